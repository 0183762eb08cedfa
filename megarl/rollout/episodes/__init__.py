"""Episodes in a run: the process that plays them, and their way to the engines and back."""
