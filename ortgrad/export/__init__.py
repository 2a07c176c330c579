"""Gradient graphs that run without PyTorch."""
