"""The sharded model as a stream of whole tensors under their Hugging Face names.

For each bucket, every rank writes the pieces that it owns into a zeroed buffer, and one integer
all-reduce over TP x PP completes it, bit for bit. That moves twice the bytes of an all-gather,
but needs no memory besides the bucket, and no case for any layout.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.models.entry import Entry, Shape, Weight
from megarl.models.ownership import Index, Place, in_shard, in_tensor, owned
from megarl.models.spec import ModelSpec
from megarl.models.table import weight_table
from megarl.reshard.buckets import plan_buckets

Bucket = dict[str, Tensor]
_ALIGNMENT = 8  # elements. Each tensor's slot in a buffer is a multiple of this


class _OwnedPiece(NamedTuple):
    """A piece of a whole tensor that this rank supplies."""

    index_in_whole: Index
    values: Callable[[], Tensor]


def stream_weights(
    shards: Sequence[tuple[Entry, Weight]],
    spec: ModelSpec,
    groups: ProcessGroups,
    bucket_bytes: int,
    with_experts: bool = True,
    table: Sequence[Entry] | None = None,
) -> Iterator[Bucket]:
    """Yields the whole model in buckets, on every rank. Every rank must run this to its end.

    A bucket is valid until the next one is asked for. A weight sync leaves the routed experts
    out, because an engine rank needs only some of them. `table` replaces the weight table.
    """
    dense: dict[str, Shape] = {}
    in_float32: dict[str, Shape] = {}
    experts: dict[str, Shape] = {}
    for entry in table or weight_table(spec, groups.layout):
        if entry.stack:
            experts |= entry.shapes
        elif entry.buffer:
            in_float32 |= entry.shapes
        else:
            dense |= entry.shapes

    like = shards[0][1].detach().new_empty(0)
    pieces = _owned_pieces(shards, Place.of(groups))
    if dense:
        yield from _stream(dense, pieces, like, groups.model, bucket_bytes)
    if in_float32:
        float32 = like.new_empty(0, dtype=torch.float32)
        yield from _stream(in_float32, pieces, float32, groups.model, bucket_bytes)
    if experts and with_experts:
        yield from _stream(experts, pieces, like, groups.expert_model, bucket_bytes)


def _stream(
    shapes: dict[str, Shape],
    pieces: dict[str, list[_OwnedPiece]],
    like: Tensor,
    group: dist.ProcessGroup,
    bucket_bytes: int,
) -> Iterator[Bucket]:
    """Yields tensors of one dtype, of which `group` has one copy. What no rank supplies is 0.

    Two buffers take turns, so the next bucket is on its way while the caller loads this one.
    """
    slot_sizes = {name: _aligned(math.prod(shape)) for name, shape in shapes.items()}
    plan = plan_buckets(slot_sizes, bucket_bytes // like.element_size())
    bucket_sizes = [sum(slot_sizes[name] for name in names) for names in plan]
    buffers = [like.new_empty(max(bucket_sizes[turn::2], default=0)) for turn in (0, 1)]
    is_sharded = group.size() > 1

    def start_bucket(index: int) -> tuple[Bucket, dist.Work | None]:
        """Writes this rank's pieces of a bucket, and starts the all-reduce that completes it."""
        names = plan[index]
        flat = buffers[index % 2][: bucket_sizes[index]]
        if is_sharded or not all(pieces[name] for name in names):
            flat.zero_()
        slots = flat.split([slot_sizes[name] for name in names])
        bucket = {}
        for name, slot in zip(names, slots, strict=True):
            shape = shapes[name]
            bucket[name] = slot[: math.prod(shape)].view(shape)
            for piece in pieces[name]:
                bucket[name][piece.index_in_whole].copy_(piece.values())
        if not is_sharded:
            return bucket, None
        return bucket, dist.all_reduce(flat.view(torch.int32), group=group, async_op=True)

    upcoming = start_bucket(0)
    for index in range(len(plan)):
        bucket, work = upcoming
        if work is not None:
            work.wait()
        if index + 1 < len(plan):
            upcoming = start_bucket(index + 1)
        yield bucket


def _aligned(elements: int) -> int:
    return math.ceil(elements / _ALIGNMENT) * _ALIGNMENT


def _owned_pieces(
    shards: Sequence[tuple[Entry, Weight]], place: Place
) -> dict[str, list[_OwnedPiece]]:
    """This rank's pieces, by the name of the whole tensor."""
    tensor_of = lru_cache(maxsize=1)(lambda shard: shard.detach())  # which may compute it

    def read(shard: Weight, index: Index) -> Tensor:
        return tensor_of(shard)[index]

    pieces = defaultdict(list)
    for entry, shard in shards:
        for piece in owned(entry, place):
            values = partial(read, shard, in_shard(entry, piece))
            pieces[piece.name].append(_OwnedPiece(in_tensor(entry, piece), values))
    return pieces
