"""The operators of the `ortgrad` domain and their helpers, a file per family."""
