"""How many parameters a model has, and how many of them each rank holds."""

from functools import lru_cache
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.memory.activations import stage_layers
from megarl.models.spec import ModelSpec


class Shard(NamedTuple):
    """The parameters on one rank. Different groups of ranks hold the copies of each kind."""

    dense: float
    experts: float

    def optimized(self, layout: Layout) -> float:
        """Those whose optimizer state the rank keeps. The copies of a shard divide it."""
        return self.dense / (layout.dp * layout.cp) + self.experts / layout.expert_dp


@lru_cache(maxsize=4096)
def shard(spec: ModelSpec, layout: Layout = Layout(), stage: int = 0) -> Shard:  # noqa: B008
    """The parameters on one rank of a pipeline stage; by default, in the whole model."""
    tables = 1 if stage == 0 else 0
    shares_embedding = spec.tied and layout.pp == 1
    if stage == layout.pp - 1 and not spec.values and not shares_embedding:
        tables += 1
    everything = tables * spec.vocab * spec.hidden
    experts = 0
    replicated = 0
    for layer, count in stage_layers(spec, layout, stage).items():
        for block in layer:
            everything += count * block.parameters
            experts += count * block.expert_parameters
            replicated += count * block.replicated_parameters
    dense = (everything - experts - replicated) / layout.tp + replicated
    if spec.tower and stage == 0:
        dense += spec.tower.parameters
    return Shard(dense, experts / (layout.ep * layout.etp))


def parameters(spec: ModelSpec, layout: Layout = Layout(), stage: int = 0) -> float:  # noqa: B008
    """Both kinds of a shard together."""
    return sum(shard(spec, layout, stage))


def used_parameters(spec: ModelSpec, tokens: float = 1) -> float:
    """The parameters that so many tokens are expected to use. One token uses the active ones."""
    dense, experts = shard(spec.blind)
    if spec.router is None:
        return dense
    unused_share = (1 - spec.router.top_k / spec.router.experts) ** tokens
    return dense + experts * (1 - unused_share)


def fullest_stages(spec: ModelSpec, layout: Layout) -> set[int]:
    """The pipeline stages that may need the most memory. If all layers are alike, its ends."""
    if spec.delta_layers or 0 < len(spec.expert_layers) < spec.layers:
        return set(range(layout.pp))
    return {0, layout.pp - 1}


def fullest_stage(spec: ModelSpec, layout: Layout) -> int:
    """The pipeline stage with the most parameters."""
    return max(fullest_stages(spec, layout), key=lambda stage: parameters(spec, layout, stage))


def most_parameters(spec: ModelSpec, layout: Layout) -> float:
    """The parameters on the fullest rank."""
    return parameters(spec, layout, fullest_stage(spec, layout))
