"""Lowering for ONNX Runtime's CPU provider."""
