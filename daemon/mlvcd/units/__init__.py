"""Limits, parsing and formatting of values with units."""
