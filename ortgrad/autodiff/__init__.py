"""The registry of gradient templates, and the reverse sweep that applies them."""
