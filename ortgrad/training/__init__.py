"""Training from an exported folder, with no PyTorch."""
