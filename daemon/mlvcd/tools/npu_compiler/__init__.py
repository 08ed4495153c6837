"""Compiles a model for the NPU: rewrites its graphs, and runs the vendor's compiler."""
