"""The operators of the `ortgrad` domain, a file per family."""
