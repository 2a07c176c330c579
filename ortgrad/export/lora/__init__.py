"""Adding LoRA adapters to an ONNX model, and merging them into its weights."""
