"""Building and reading ONNX graphs: nodes, symbolic shapes and the `ortgrad` operators."""
