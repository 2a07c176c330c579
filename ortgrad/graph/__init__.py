"""Building and reading ONNX graphs: nodes and symbolic shapes."""
