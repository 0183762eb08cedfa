"""From the training layout to the engines' shards, or to a stream of whole tensors."""
