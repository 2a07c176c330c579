"""Rewrites of a forward graph that leave out the rows that nothing needs."""
