"""What a run shows: the console, the metrics file and TensorBoard."""
