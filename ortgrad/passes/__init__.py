"""Graph passes: simplify, split into forward and backward, and lower for a target."""
