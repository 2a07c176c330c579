"""Lowering for ONNX Runtime's CUDA provider."""
