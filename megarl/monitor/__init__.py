"""What a run shows: the console, TensorBoard, and the records that `megarl report` reads."""
