"""The sharded model as a stream of whole tensors under their Hugging Face names.

For each bucket, every rank writes the pieces that it owns into a zeroed buffer, and one integer
all-reduce over TP x PP completes it, bit for bit. That moves twice the bytes of an all-gather,
but needs no memory besides the bucket, and no case for any layout.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.models.entry import Entry
from megarl.models.ownership import Index, Place, in_shard, in_tensor, owned
from megarl.models.spec import ModelSpec
from megarl.models.table import tensor_shapes
from megarl.reshard.buckets import plan_buckets

Bucket = dict[str, Tensor]


def stream_weights(
    shards: Sequence[tuple[Entry, Tensor]],
    spec: ModelSpec,
    groups: ProcessGroups,
    bucket_bytes: int,
) -> Iterator[Bucket]:
    """Every rank must run this to its end. A bucket is valid until the next one is asked for.

    The next bucket is already on its way while the caller loads this one.
    """
    shapes, like = tensor_shapes(spec), shards[0][1]
    sizes = {name: math.prod(shape) + -math.prod(shape) % 8 for name, shape in shapes.items()}
    plan = plan_buckets(sizes, bucket_bytes // like.element_size())
    totals = [sum(sizes[name] for name in names) for names in plan]
    buffers = [like.new_empty(max(totals[parity::2], default=0)) for parity in (0, 1)]
    supplied = _owned_pieces(shards, Place.of(groups))
    shared = groups.model.size() > 1

    def start(index: int) -> tuple[Bucket, dist.Work | None]:
        flat = buffers[index % 2][: totals[index]]
        if shared:
            flat.zero_()
        bucket = {}
        for name, slot in zip(
            plan[index], flat.split([sizes[n] for n in plan[index]]), strict=True
        ):
            bucket[name] = whole = slot[: math.prod(shapes[name])].view(shapes[name])
            for index_in_whole, values in supplied[name]:
                whole[index_in_whole].copy_(values)
        if not shared:
            return bucket, None
        return bucket, dist.all_reduce(flat.view(torch.int32), group=groups.model, async_op=True)

    coming = start(0)
    for index in range(len(plan)):
        bucket, work = coming
        if work is not None:
            work.wait()
        if index + 1 < len(plan):
            coming = start(index + 1)
        yield bucket


def _owned_pieces(
    shards: Sequence[tuple[Entry, Tensor]], place: Place
) -> dict[str, list[tuple[Index, Tensor]]]:
    """For each tensor, where this rank's pieces lie in it, and their values."""
    pieces = defaultdict(list)
    for entry, shard in shards:
        for piece in owned(entry, place):
            values = shard.detach()[in_shard(entry, piece)]
            pieces[piece.name].append((in_tensor(entry, piece), values))
    return pieces
