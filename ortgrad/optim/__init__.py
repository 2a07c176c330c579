"""Optimizers as graphs, and their state."""
