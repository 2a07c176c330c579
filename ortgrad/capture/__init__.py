"""From PyTorch to ONNX: partitioning a captured graph, and translating its operators."""
