"""A rank's share of a model's experts, in the one form that the trainer and the engines share."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megarl.config.schema import Rollout
from megarl.models.mixture import router_of
from megarl.models.spec import ModelSpec

Matrix = Literal["gate", "up", "down"]
MATRICES: tuple[Matrix, ...] = ("gate", "up", "down")


class ExpertShard(NamedTuple):
    """What a rank holds of an expert layer."""

    experts: range
    neurons: range  # of each of those experts' inner width

    def overlap(self, other: "ExpertShard") -> "ExpertShard":
        return ExpertShard(
            _overlap(self.experts, other.experts), _overlap(self.neurons, other.neurons)
        )

    @property
    def size(self) -> int:
        """Its neurons, over all its experts."""
        return len(self.experts) * len(self.neurons)


def nth_part(length: int, index: int, parts: int) -> range:
    """One of `parts` equal runs of `range(length)`."""
    return range(index * length // parts, (index + 1) * length // parts)


def replica_shards(spec: ModelSpec, settings: Rollout) -> tuple[ExpertShard, ...]:
    """What each rank of an engine replica holds: some experts whole, or a slice of all."""
    experts = router_of(spec).experts
    width = spec.expert_ffn
    tp = settings.tp
    if settings.expert_parallel:
        return tuple(ExpertShard(nth_part(experts, rank, tp), range(width)) for rank in range(tp))
    return tuple(ExpertShard(range(experts), nth_part(width, rank, tp)) for rank in range(tp))


class ExpertPart(NamedTuple):
    """A box of one matrix of some experts. All numbers count over the whole model."""

    layer: int
    matrix: Matrix
    shard: ExpertShard
    hidden: range

    @property
    def shape(self) -> tuple[int, int, int]:
        if self.matrix == "down":
            return len(self.shard.experts), len(self.hidden), len(self.shard.neurons)
        return len(self.shard.experts), len(self.shard.neurons), len(self.hidden)

    @property
    def elements(self) -> int:
        return self.shard.size * len(self.hidden)

    def slices(self, outer: ExpertShard) -> tuple[slice, slice, slice]:
        """Its place in the matrix of a shard that contains it."""
        experts = _within(self.shard.experts, outer.experts)
        neurons = _within(self.shard.neurons, outer.neurons)
        hidden = slice(self.hidden.start, self.hidden.stop)
        return (experts, hidden, neurons) if self.matrix == "down" else (experts, neurons, hidden)


class StackedExperts(NamedTuple):
    """A rank's weights of one expert layer."""

    gate_up: Tensor  # [experts, 2 x neurons, hidden], the gate first
    down: Tensor  # [experts, hidden, neurons]

    def gate_and_up(self) -> tuple[Tensor, ...]:
        return self.gate_up.chunk(2, dim=1)


class AlternatingExperts(StackedExperts):
    """Weights in which each neuron's gate row is followed by its up row."""

    def gate_and_up(self) -> tuple[Tensor, ...]:
        return self.gate_up[:, 0::2], self.gate_up[:, 1::2]


class ExpertWeights(NamedTuple):
    """The same shard of each of a rank's expert layers, which go by their number in the model."""

    shard: ExpertShard
    layers: Mapping[int, StackedExperts]

    def view(self, part: ExpertPart) -> Tensor:
        """The weights of `part`, which must lie inside the shard."""
        stacked = self.layers[part.layer]
        if part.matrix == "down":
            return stacked.down[part.slices(self.shard)]
        gate, up = stacked.gate_and_up()
        matrix = gate if part.matrix == "gate" else up
        return matrix[part.slices(self.shard)]

    def fingerprint(self, layer: int) -> Tensor:
        """One weight of each neuron in each matrix: [experts, 3, neurons]."""
        stacked = self.layers[layer]
        gate, up = stacked.gate_and_up()
        return torch.stack([gate[:, :, 0], up[:, :, 0], stacked.down[:, 0]], dim=1)

    def own_fingerprints(self, fingerprints: Tensor) -> Tensor:
        """This shard's place among a model's fingerprints: [layers, experts, 3, neurons]."""
        experts, neurons = self.shard
        return fingerprints[:, experts.start : experts.stop, :, neurons.start : neurons.stop]


class ExpertUpdate(NamedTuple):
    """New experts for one engine rank."""

    # Of all experts. They come by another way than the parts, and so show a misplaced one.
    fingerprints: Tensor
    # Every rank must run this to its end. A tensor is valid until the next is asked for.
    parts: Iterator[tuple[ExpertPart, Tensor]]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
