"""Reading an ONNX model, preparing it, adding its gradients, and writing it."""
