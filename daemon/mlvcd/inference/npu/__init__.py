"""Inference on the RK3588's NPU. See docs/npu.md."""
