"""From the training layout to a stream of whole tensors."""
