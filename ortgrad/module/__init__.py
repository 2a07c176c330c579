"""`ORTModule`, `TrainStep`, their Dynamo backend and their report."""
