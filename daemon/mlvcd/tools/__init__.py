"""Benchmarks, evaluation, model import and training. Recording and decoding never import these tools."""
