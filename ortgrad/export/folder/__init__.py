"""The training folder: its layout, the optimizer update in its graph, and its files."""
