"""The NVIDIA backends, `cuda` and `tensorrt`."""
