"""An engine rank's experts: their loading, and the checks that each is in its place."""

from collections.abc import Iterable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from megarl.engines.expert_names import ExpertTensor
from megarl.errors import RunError
from megarl.reshard.expert_weights import (
    MATRICES,
    ExpertPart,
    ExpertShard,
    ExpertUpdate,
    ExpertWeights,
)


class EngineExperts:
    """Writes straight into the engine's stacked weights, which no kernel may have reordered."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights = weights
        self._layers = sorted(weights.layers)
        self._hidden = weights.layers[self._layers[0]].down.shape[1]

    def load(self, update: ExpertUpdate | None) -> None:
        if update is None:
            raise RunError("The weight sync left out the experts.")
        self._copy(update.parts)
        self._compare(update.fingerprints)

    def holds(self, named: ExpertTensor, tensor: Tensor) -> bool:
        """Whether this rank's share of a whole tensor, if it has one, equals it."""
        first = named.expert or 0
        for matrix, stacked in named.split(tensor).items():
            given = ExpertShard(range(first, first + len(stacked)), self._weights.shard.neurons)
            shard = self._weights.shard.overlap(given)
            if not shard.size:
                continue
            expected = stacked.narrow(0, shard.experts.start - first, len(shard.experts))
            dim = 2 if matrix == "down" else 1
            expected = expected.narrow(dim, shard.neurons.start, len(shard.neurons))
            part = ExpertPart(named.layer, matrix, shard, range(self._hidden))
            if not self._weights.view(part).equal(expected):
                return False
        return True

    def _copy(self, parts: Iterable[tuple[ExpertPart, Tensor]]) -> None:
        own = self._weights.shard
        # The elements that each expert has got of each matrix.
        counts = {key: np.zeros(own.experts.stop, int) for key in product(self._layers, MATRICES)}
        for part, tensor in parts:
            experts = part.shard.experts
            if part.shard.overlap(own) != part.shard:
                raise RunError(
                    f"The weight sync sent {part.shard} of layer {part.layer} to an engine rank "
                    f"that holds {own}."
                )
            self._weights.view(part).copy_(tensor)
            counts[part.layer, part.matrix][experts.start : experts.stop] += tensor[0].numel()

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
        found = torch.stack([self._weights.fingerprint(layer) for layer in self._layers])
        differs = (found != expected) & ~(found.isnan() & expected.isnan())
        if differs.any():
            layer, expert, matrix = differs.any(dim=-1).nonzero()[0].tolist()
            raise RunError(
                f"After the weight sync, an engine's expert {self._weights.shard.experts[expert]} "
                f"in layer {self._layers[layer]} is not the trainer's ({MATRICES[matrix]} matrix). "
                "Run `megarl verify` on this recipe."
            )
