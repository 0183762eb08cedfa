"""How many parameters a model's adapters have, and how many of them each rank holds."""

import math
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.memory.activations import stage_layers
from megarl.memory.parameters import Shard
from megarl.models.adapters import Adapters, factor_entries, shard_shape
from megarl.models.spec import ModelSpec
from megarl.models.table import weight_table


class AdapterSizes(NamedTuple):
    """Numbers of parameters in the whole model."""

    split: Shard  # the factors that TP or ETP ranks split
    whole: Shard  # and those that each of them holds
    largest: Shard  # of the adapted parameters. One is merged at a time

    @classmethod
    def of(cls, spec: ModelSpec, adapters: Adapters) -> "AdapterSizes":
        split = [0, 0]
        whole = [0, 0]
        largest = [0, 0]
        for entry in weight_table(spec, Layout()):
            kind = 1 if entry.stack else 0
            for factor in factor_entries(entry, adapters) or ():
                counts = split if factor.shard_length else whole
                counts[kind] += math.prod(shard_shape(factor))
                largest[kind] = max(largest[kind], sum(map(math.prod, entry.shapes.values())))
        return cls(Shard(*split), Shard(*whole), Shard(*largest))

    def shard(self, spec: ModelSpec, layout: Layout, stage: int) -> Shard:
        share = stage_layers(spec, layout, stage).total() / spec.layers
        dense = self.split.dense / layout.tp + self.whole.dense
        experts = (self.split.experts / layout.etp + self.whole.experts) / layout.ep
        return Shard(share * dense, share * experts)

    def merged(self, layout: Layout) -> float:
        """The most merged weights that a rank has at a moment."""
        return max(self.largest.dense / layout.tp, self.largest.experts / (layout.ep * layout.etp))
