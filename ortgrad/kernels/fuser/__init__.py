"""The fuser, which inlines and groups a graph's nodes, and replaces the groups by kernels."""
