"""Running ONNX graphs on PyTorch tensors."""
