"""Turning nodes into calls of PyTorch's own CUDA kernels."""
