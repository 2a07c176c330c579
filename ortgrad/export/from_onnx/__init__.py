"""Building the graphs of a training folder from an ONNX model and a loss."""
