"""Verification of stores, segments and exported originals against their signatures."""
