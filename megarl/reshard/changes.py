"""`rollout.sync_changes`: a split run's sync carries only the dense values that have changed.

Both sides keep their shard, as last sent, on the host. The trainer streams the XOR of the new bits
and the old, which the stream's integer all-reduce keeps exact. Most of it is 0, and isn't sent.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.models.entry import Entry, Shape, Weight
from megarl.reshard.engine_cuts import Cut

Bucket = dict[str, Tensor]
Shards = Sequence[tuple[Entry, Weight]]
# After a tensor's name, these say how its XOR travels. A bare name has the values themselves.
_DENSE = "#dense"
_SPARSE = "#sparse"
_INDEX = torch.int32


@dataclass(frozen=True, eq=False)
class _Xor:
    """A `Weight` whose bits are set where two versions differ."""

    new: Weight
    old: Tensor

    def detach(self) -> Tensor:
        new = self.new.detach()
        return (_bits(new) ^ _bits(self.old).to(new.device)).view(new.dtype)


class SentWeights:
    """The trainer's side. A sync runs one of the two streams to its end, on every rank."""

    def __init__(self, stream: Callable[[Shards], Iterable[Bucket]]) -> None:
        self._stream = stream
        self._sent: dict[str, Tensor] = {}  # by parameter
        self._shards: Shards = ()
        self._next_version = 0
        self.version: int | None = None  # that was sent last

    def offer(self, shards: Shards, version: int) -> "SentWeights":
        """Names the weights of the next stream."""
        self._shards = [(entry, shard) for entry, shard in shards if not entry.stack]
        self._next_version = version
        return self

    def __iter__(self) -> Iterator[Bucket]:
        """The values themselves."""
        yield from self._stream(self._shards)
        self._remember()

    def changes(self) -> Iterator[Bucket]:
        """Their XOR with those of `version`, for `encode`."""
        yield from self._stream(
            [(entry, _Xor(shard, self._sent[entry.parameter])) for entry, shard in self._shards]
        )
        self._remember()

    def _remember(self) -> None:
        for entry, shard in self._shards:
            self._sent[entry.parameter] = shard.detach().to("cpu", copy=True)
        self.version = self._next_version


def encode(changes: Bucket, cuts: Mapping[str, Cut]) -> tuple[Bucket, dict[str, Cut]]:
    """A bucket of XORs as it travels, with its own cuts. Each takes the shorter of two forms.

    The sparse form has a row for each part: the places of its changes, and then their bits.
    """
    bucket = {}
    new_cuts = {}
    for name, xor in changes.items():
        cut = cuts.get(name)
        parts = [_part(_bits(xor), cut, rank) for rank in range(len(cut.parts) if cut else 1)]
        most = max(1, *(int(part.count_nonzero()) for part in parts))
        is_shorter = most * (_INDEX.itemsize + xor.itemsize) < parts[0].nbytes
        if is_shorter and parts[0].numel() < torch.iinfo(_INDEX).max:
            key = name + _SPARSE
            bucket[key] = torch.stack([_sparse_row(part, most) for part in parts]).view(xor.dtype)
            if cut:
                new_cuts[key] = Cut(0, tuple(range(row, row + 1) for row in range(len(parts))))
        else:
            key = name + _DENSE
            bucket[key] = xor
            if cut:
                new_cuts[key] = cut
    return bucket, new_cuts


def _sparse_row(bits: Tensor, length: int) -> Tensor:
    """Padding changes no bit."""
    flat = bits.flatten()
    found = flat.nonzero().flatten()
    padding = (0, length - len(found))
    places = torch.nn.functional.pad(found.to(_INDEX), padding)
    return torch.cat([places.view(bits.dtype), torch.nn.functional.pad(flat[found], padding)])


class ReceivedWeights:
    """An engine rank's side."""

    def __init__(self, cuts: Mapping[str, Cut], rank: int) -> None:
        self._cuts = cuts
        self._rank = rank
        self._parts: dict[str, Tensor] = {}
        self._shapes: dict[str, Shape] = {}

    def decode(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Yields the buckets that a sync of all values would have brought."""
        for bucket in buckets:
            yield dict(self._decode(key, tensor) for key, tensor in bucket.items())

    def _decode(self, key: str, tensor: Tensor) -> tuple[str, Tensor]:
        name = key.removesuffix(_DENSE).removesuffix(_SPARSE)
        cut = self._cuts.get(name)
        if key == name:
            own = _part(tensor, cut, self._rank)
            self._parts[name] = torch.empty(own.shape, dtype=own.dtype).copy_(own)
            self._shapes[name] = tuple(tensor.shape)
            return name, tensor

        part = self._parts[name].to(tensor.device)
        if key.endswith(_DENSE):
            _bits(part).bitwise_xor_(_part(_bits(tensor), cut, self._rank))
        else:
            _apply_row(_bits(part).view(-1), _bits(tensor)[self._rank if cut else 0])
        self._parts[name].copy_(part)
        if cut is None:
            return name, part
        whole = part.new_full(self._shapes[name], math.nan)
        _part(whole, cut, self._rank).copy_(part)
        return name, whole


def _apply_row(bits: Tensor, row: Tensor) -> None:
    length = row.nbytes // (_INDEX.itemsize + row.itemsize)
    places = row[:-length].clone().view(_INDEX)  # a copy is aligned
    changes = row[-length:]
    is_real = changes != 0
    bits[places[is_real].long()] ^= changes[is_real]


def _part(tensor: Tensor, cut: Cut | None, rank: int) -> Tensor:
    if cut is None:
        return tensor
    return tensor.narrow(cut.dim, cut.parts[rank].start, len(cut.parts[rank]))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])
