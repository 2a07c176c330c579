"""Ways around the wrong kernels of particular ONNX Runtime releases."""
