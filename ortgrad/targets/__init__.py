"""Where a graph will run, and the passes that lower it for that place."""
