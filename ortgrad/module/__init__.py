"""The wrapper, its Dynamo backend and its autograd Function."""
