"""Back ends that run a model's graphs: the CPU and the NPU."""
