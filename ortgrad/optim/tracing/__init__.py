"""Tracing any optimizer into a graph, by running its `step` on fake tensors."""
