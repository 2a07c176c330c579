"""Rewriting a file's graph so that its tensors stay on a WebGPU device."""
