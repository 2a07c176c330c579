"""Symbolic sizes, indices and expression trees, which describe what a kernel computes."""
