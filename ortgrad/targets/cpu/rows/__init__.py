"""Rewrites of a forward graph that skip the rows on which no output depends."""
