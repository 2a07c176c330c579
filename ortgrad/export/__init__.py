"""Writing ONNX models that compute gradients or train, and that run without PyTorch.

The modules at this level are the entry points. They call `from_onnx`, `from_torch` and `lora` to
build graphs, `folder` to add the optimizer and write a training folder, and `onnx_model` to read,
prepare and write ONNX models.
"""
