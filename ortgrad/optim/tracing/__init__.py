"""The graph of any optimizer, from running its own `step` on fake tensors."""
