"""The public Python API: `Reader` and `Writer`."""
