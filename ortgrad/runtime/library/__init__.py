"""Calls of PyTorch's own CUDA kernels from inside a graph."""
