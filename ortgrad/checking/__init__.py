"""Checking results: a module against eager PyTorch, an ONNX model against finite differences."""
