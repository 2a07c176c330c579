"""Workarounds for wrong kernels in particular releases of ONNX Runtime."""
