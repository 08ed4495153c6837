"""The benchmarks of `mlvcd bench`."""
