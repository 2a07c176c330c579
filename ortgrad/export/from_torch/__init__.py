"""Tracing PyTorch modules and optimizers into graphs that run without PyTorch."""
