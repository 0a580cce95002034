"""Builds the ONNX encoder: CLIP, the residual network, INT8 quantization and FP16."""
