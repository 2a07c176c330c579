"""Kernels for NVIDIA's GPUs: the same members as on the CPU, written in Triton."""
