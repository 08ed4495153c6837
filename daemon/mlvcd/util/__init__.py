"""Clocks, atomic files, range sets and thread pools."""
