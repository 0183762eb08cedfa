"""`rollout.fp8`: an engine's matrices are quantised in place as they arrive.

Each row of a rank's shard has its own scale. So no scale is shared between ranks, and a shard may
end anywhere.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.engines.experts import EngineExperts
from megarl.errors import RunError
from megarl.reshard.engine_cuts import Cut
from megarl.reshard.expert_weights import MATRICES, ExpertPart, ExpertUpdate, ExpertWeights, Matrix

FP8 = torch.float8_e4m3fn
_CHUNK = 2**23  # elements that are in float32 at once

Bucket = dict[str, Tensor]


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and the float32 scale of each row that multiplies them."""
    largest = matrix.abs().amax(-1, keepdim=True).float()
    scales = (largest / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (matrix / scales).to(FP8), scales


def rounded(matrix: Tensor) -> Tensor:
    """What is left of a matrix in FP8, in its own dtype."""
    values, scales = quantize(matrix)
    return (values.float() * scales).to(matrix.dtype)


class Fp8Storage(NamedTuple):
    """Where an engine keeps a matrix, or a stack of them."""

    values: Tensor
    scales: Tensor | None = None  # None: `values` isn't FP8, and takes the rounded matrix

    def write(self, matrix: Tensor) -> None:
        for stored, wanted in self._chunks(matrix):
            stored.copy_(wanted)

    def holds(self, matrix: Tensor) -> bool:
        return all(stored.float().equal(wanted.float()) for stored, wanted in self._chunks(matrix))

    def _chunks(self, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of the storage, each with what it should hold."""
        step = max(_CHUNK // matrix[0].numel(), 1)
        for start in range(0, len(matrix), step):
            chunk = slice(start, start + step)
            if self.scales is None:
                yield self.values[chunk], rounded(matrix[chunk])
            else:
                values, scales = quantize(matrix[chunk])
                yield self.values[chunk], values
                yield self.scales[chunk], scales


class Fp8Shard(NamedTuple):
    """One rank's part of a Hugging Face matrix."""

    dim: int
    part: range
    storage: Fp8Storage

    def of(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(self.dim, self.part.start, len(self.part))


class Fp8Matrices:
    """An engine's quantised matrices, other than those of routed experts."""

    def __init__(self, shards: Mapping[str, Sequence[Fp8Shard]]) -> None:
        self._shards = shards

    @classmethod
    def emulated(cls, weights: Mapping[str, Tensor], cuts: Mapping[str, Cut]) -> "Fp8Matrices":
        """In whole `weights` of a wider dtype, rounded as the ranks of `cuts` would round them."""
        shards = {}
        for name, (dim, parts) in cuts.items():
            shards[name] = [
                Fp8Shard(dim, part, Fp8Storage(weights[name].narrow(dim, part.start, len(part))))
                for part in dict.fromkeys(parts)
            ]
        return cls(shards)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def load(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Quantises its own matrices, and yields all else."""
        missing = set(self._shards)
        for bucket in buckets:
            for name in bucket.keys() & self._shards.keys():
                for shard in self._shards[name]:
                    shard.storage.write(shard.of(bucket[name]))
            missing -= bucket.keys()
            others = {name: tensor for name, tensor in bucket.items() if name not in self}
            if others:
                yield others
        if missing:
            raise RunError(f"The weight sync left out {min(missing)}.")

    def holds(self, name: str, matrix: Tensor) -> bool:
        return all(shard.storage.holds(shard.of(matrix)) for shard in self._shards[name])


@dataclass
class _Arriving:
    """One matrix of a layer's experts, until all its parts have come."""

    weights: Tensor
    elements: int = 0


class Fp8Experts(EngineExperts):
    """A row's scale needs the whole row, and a sync brings slices. So it collects each matrix."""

    def __init__(self, weights: ExpertWeights, scales: ExpertWeights | None = None) -> None:
        """`scales` has the weights' shapes, with one column. `Fp8Storage` explains None."""
        super().__init__(weights)
        self._scales = scales
        self._arriving: dict[tuple[int, Matrix], _Arriving] = {}
        self._arrived: dict[tuple[int, Matrix], Tensor] = {}  # fingerprints, before rounding

    def load(self, buckets: Iterable[Bucket], update: ExpertUpdate | None) -> Iterator[Bucket]:
        self._arriving = {}
        yield from super().load(buckets, update)
        self._arrived = {}

    def _store(self, part: ExpertPart, tensor: Tensor) -> None:
        key = part.layer, part.matrix
        whole = part._replace(shard=self._weights.shard, hidden=range(self._hidden))
        if key not in self._arriving:
            self._arriving[key] = _Arriving(tensor.new_empty(whole.shape))
        arriving = self._arriving[key]
        arriving.weights[part.slices(whole.shard)] = tensor
        arriving.elements += part.elements
        if arriving.elements == whole.elements:
            weights = self._arriving.pop(key).weights
            self._storage(whole).write(weights)
            fingerprint = weights[:, 0] if part.matrix == "down" else weights[:, :, 0]
            self._arrived[key] = fingerprint.clone()

    def _equals(self, part: ExpertPart, values: Tensor) -> bool:
        return self._storage(part).holds(values)

    def _fingerprint(self, layer: int) -> Tensor:
        return torch.stack([self._arrived[layer, matrix] for matrix in MATRICES], dim=1)

    def _storage(self, part: ExpertPart) -> Fp8Storage:
        """Of a part with whole rows of this rank's shard."""
        # A slice of the scales' one column ends with it.
        return Fp8Storage(self._weights.view(part), self._scales and self._scales.view(part))
