"""What the layers of a pipeline stage keep for a pass, summed from their blocks."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Layer, PassSettings
from megarl.models.spec import ModelSpec


class StageActivations(NamedTuple):
    """On one rank, in numbers for each token of its CP share of a pack."""

    kept: float  # by all the stage's layers, from the forward pass until the backward pass
    backward_peak: float  # on top of that, in the layer that needs the most
    forward_peak: float  # in a pass without gradients
    weight_gradient: float  # beside `backward_peak`, in numbers for the whole pack


@lru_cache(maxsize=4096)
def stage_layers(spec: ModelSpec, layout: Layout, stage: int) -> Counter[Layer]:
    """The layers of a pipeline stage, counted by kind."""
    chunks = layout.layer_ranges(spec.layers)[stage :: layout.pp]
    return Counter(spec.layer_blocks[index] for chunk in chunks for index in chunk)


@lru_cache(maxsize=4096)
def stage_activations(
    spec: ModelSpec, stage: int, settings: PassSettings, recompute: str
) -> StageActivations:
    """Sums what the stage's layers keep, and finds their largest peaks."""
    kept = 0.0
    backward_peak = 0.0
    forward_peak = 0.0
    weight_gradient = 0.0
    for layer, count in stage_layers(spec, settings.layout, stage).items():
        blocks = [block.activations(settings) for block in layer]
        everything = sum(block.kept for block in blocks)
        if recompute == "full":
            stays = settings.stream(spec.hidden)  # the layer's input
        elif recompute == "selective":
            stays = everything - sum(block.recomputed for block in blocks)
        else:
            stays = everything
        kept += count * stays
        scratch = max(block.backward_peak for block in blocks)
        backward_peak = max(backward_peak, everything - stays + scratch)
        forward_peak = max(forward_peak, *(block.forward_peak for block in blocks))
        weight_gradient = max(weight_gradient, *(block.weight_gradient for block in blocks))
    return StageActivations(kept, backward_peak, forward_peak, weight_gradient)
