"""Gives the embedding a sparse gradient, so that only a pack's rows are added to `main_grad`.

A dense one has a row for every token of the vocabulary, which each micro-batch would fill with
zeros, round to bf16 and add.
"""

from functools import partial
from types import SimpleNamespace

from torch.nn.functional import embedding


def apply() -> None:
    from megatron.core.tensor_parallel import layers

    layers.F = SimpleNamespace(embedding=partial(embedding, sparse=True))  # its only use of `F`
