"""Quality metrics, test clips and reference codecs."""
