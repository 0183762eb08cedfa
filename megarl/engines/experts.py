"""An engine rank's experts: their loading, and the checks that each is in its place."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from megarl.engines.expert_names import ExpertTensor, expert_tensor
from megarl.errors import RunError
from megarl.reshard.expert_weights import (
    MATRICES,
    ExpertPart,
    ExpertShard,
    ExpertUpdate,
    ExpertWeights,
    Matrix,
)

# For each layer and matrix, the elements that each expert has got in one sync.
_Counts = dict[tuple[int, Matrix], np.ndarray]


class EngineExperts:
    """Writes straight into the engine's stacked weights, which no kernel may have reordered."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights = weights
        self._layers = sorted(weights.layers)
        self._hidden = weights.layers[self._layers[0]].down.shape[1]

    def load(
        self, buckets: Iterable[dict[str, Tensor]], update: ExpertUpdate | None
    ) -> Iterator[dict[str, Tensor]]:
        """Loads the experts of `update`, and whole ones from `buckets`. Yields all else."""
        last = self._weights.shard.experts.stop
        counts = {key: np.zeros(last, int) for key in product(self._layers, MATRICES)}
        if update:
            self._write(update.parts, counts)
        for bucket in buckets:
            others = {}
            for name, tensor in bucket.items():
                named = expert_tensor(name)
                if named:
                    self._write(self._own_parts(named, tensor), counts)
                else:
                    others[name] = tensor
            if others:
                yield others
        self._check_counts(counts)
        if update:
            self._compare(update.fingerprints)

    def holds(self, named: ExpertTensor, tensor: Tensor) -> bool:
        """Whether this rank's share of a whole tensor, if it has one, equals it."""
        parts = self._own_parts(named, tensor)
        return all(self._equals(part, values) for part, values in parts)

    def _store(self, part: ExpertPart, tensor: Tensor) -> None:
        self._weights.view(part).copy_(tensor)

    def _equals(self, part: ExpertPart, values: Tensor) -> bool:
        return self._weights.view(part).equal(values)

    def _fingerprint(self, layer: int) -> Tensor:
        return self._weights.fingerprint(layer)

    def _own_parts(
        self, named: ExpertTensor, tensor: Tensor
    ) -> Iterator[tuple[ExpertPart, Tensor]]:
        """This rank's share of a whole tensor."""
        own = self._weights.shard
        first = named.expert or 0
        for matrix, stacked in named.split(tensor).items():
            shard = own.overlap(ExpertShard(range(first, first + len(stacked)), own.neurons))
            if shard.size:
                values = stacked.narrow(0, shard.experts.start - first, len(shard.experts))
                dim = 2 if matrix == "down" else 1
                values = values.narrow(dim, shard.neurons.start, len(shard.neurons))
                yield ExpertPart(named.layer, matrix, shard, range(self._hidden)), values

    def _write(self, parts: Iterable[tuple[ExpertPart, Tensor]], counts: _Counts) -> None:
        own = self._weights.shard
        for part, tensor in parts:
            if part.shard.overlap(own) != part.shard:
                raise RunError(
                    f"The weight sync sent {part.shard} of layer {part.layer} to an engine rank "
                    f"that holds {own}."
                )
            self._store(part, tensor)
            experts = part.shard.experts
            counts[part.layer, part.matrix][experts.start : experts.stop] += tensor[0].numel()

    def _check_counts(self, counts: _Counts) -> None:
        own = self._weights.shard
        whole = len(own.neurons) * self._hidden
        for (layer, matrix), count in counts.items():
            for expert in own.experts:
                if count[expert] != whole:
                    fault = "left out" if count[expert] < whole else "repeated"
                    raise RunError(
                        f"The weight sync {fault} weights of expert {expert} in layer {layer} "
                        f"({matrix} matrix)."
                    )

    def _compare(self, fingerprints: Tensor) -> None:
        expected = self._weights.own_fingerprints(fingerprints)
        found = torch.stack([self._fingerprint(layer) for layer in self._layers])
        differs = (found != expected) & ~(found.isnan() & expected.isnan())
        if differs.any():
            layer, expert, matrix = differs.any(dim=-1).nonzero()[0].tolist()
            raise RunError(
                f"After the weight sync, an engine's expert {self._weights.shard.experts[expert]} "
                f"in layer {self._layers[layer]} is not the trainer's ({MATRICES[matrix]} matrix). "
                "Run `megarl verify` on this recipe."
            )
