"""The parts of a layer: their tensors, costs and limits. Free of torch, for `megarl plan`."""
