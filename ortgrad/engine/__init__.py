"""Compiled programs, their cache and their autograd Function, for the wrapper and TrainStep."""
