"""Converts Microsoft's and rkvc's model files to model packages."""
