"""The dense weights' way to colocated engines: from their owners, to the ranks that hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.config.schema import Rollout
from megarl.models.entry import Entry, Shape, Weight
from megarl.models.ownership import Index, Place, in_shard, owned
from megarl.models.spec import ModelSpec
from megarl.models.table import weight_table
from megarl.reshard.canvas import Canvas
from megarl.reshard.dense_plan import Box, BucketPlan, Move, dense_plan
from megarl.reshard.engine_cuts import engine_cuts
from megarl.reshard.stream import Bucket, stream_weights

Shards = Sequence[tuple[Entry, Weight]]


class _Round(NamedTuple):
    """An all-to-all that is under way."""

    work: dist.Work
    arrivals: list[tuple[Box, Tensor]]
    outgoing: Tensor  # which must outlive the work


def dense_buckets(
    shards: Shards, spec: ModelSpec, groups: ProcessGroups, settings: Rollout, bucket_bytes: int
) -> Iterator[Bucket]:
    """All weights but the routed experts, for a fleet. Every rank must run this to its end.

    A colocated rank gets what `engine_cuts` says that its engine holds, and NaN around it. A rank
    of a split run gets whole tensors, which its links cut.
    """
    group = groups.model
    if settings.gpus or settings.sync_whole or group.size() == 1:
        yield from stream_weights(shards, spec, groups, bucket_bytes, with_experts=False)
        return

    own = _OwnPieces(shards, Place.of(groups))
    pieces = [own.boxes] * group.size()
    dist.all_gather_object(pieces, own.boxes, group=group)
    cuts = tuple(engine_cuts(spec, settings).items())
    engine_ranks = tuple(rank % settings.tp for rank in dist.get_process_group_ranks(group))
    dense = [entry for entry in weight_table(spec, groups.layout) if not entry.stack]
    for is_buffer, dtype in ((False, shards[0][1].detach().dtype), (True, torch.float32)):
        shapes: dict[str, Shape] = {}
        for entry in dense:
            if entry.buffer == is_buffer:
                shapes |= entry.shapes
        limit = max(bucket_bytes // dtype.itemsize, 1)
        plans = dense_plan(
            tuple(shapes.items()), tuple(pieces), cuts, engine_ranks, group.rank(), limit
        )
        yield from _Exchange(own.read, group, dtype, groups.world.device).run(plans)


class _OwnPieces:
    """What this rank supplies of the dense tensors."""

    def __init__(self, shards: Shards, place: Place) -> None:
        # A weight with adapters is merged as it is read, so one is kept.
        self._tensor = lru_cache(maxsize=1)(lambda number: shards[number][1].detach())
        self._places: dict[Box, tuple[int, Index]] = {}
        for number, (entry, _) in enumerate(shards):
            for piece in [] if entry.stack else owned(entry, place):
                whole = Box.whole(piece.name, entry.shapes[piece.name])
                box = whole.within(entry.dim, range(piece.start, piece.start + piece.length))
                self._places[box] = number, in_shard(entry, piece)
        self.boxes = tuple(self._places)

    def read(self, piece: Box, box: Box) -> Tensor:
        number, index = self._places[piece]
        return self._tensor(number)[index][box.slices(piece)]


class _Exchange:
    """Runs a plan in two buckets' memory: one that the engine loads, and a round's parcels."""

    def __init__(
        self,
        read: Callable[[Box, Box], Tensor],
        group: dist.ProcessGroup,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._read = read
        self._group = group
        self._dtype = dtype
        self._device = device

    def run(self, plans: Sequence[BucketPlan]) -> Iterator[Bucket]:
        """The next bucket's first round is on its way while the caller loads this one."""
        canvas = Canvas(self._device)
        canvas.reserve((plan.shapes for plan in plans), self._dtype)
        rounds = (self._start(plan, index) for plan in plans for index in range(plan.rounds))
        under_way = next(rounds, None)
        for plan in plans:
            bucket = canvas.blank(plan.shapes, self._dtype)
            for name in plan.unowned:
                bucket[name].zero_()
            for move in plan.moves:
                if move.sender == move.receiver:
                    bucket[move.box.name][move.box.slices()].copy_(self._read(move.piece, move.box))
            for _ in range(plan.rounds):
                assert under_way
                _finish(under_way, bucket)
                under_way = None  # freed before the next round allocates its own
                under_way = next(rounds, None)
            yield bucket

    def _start(self, plan: BucketPlan, index: int) -> _Round:
        member = self._group.rank()
        moves = [
            move._replace(box=move.box.in_round(index, plan.rounds))
            for move in plan.moves
            if move.sender != move.receiver
        ]
        sends = [(move.receiver, move) for move in moves if move.sender == member]
        receives = [(move.sender, move) for move in moves if move.receiver == member]
        outgoing, send_sizes, send_slots = self._parcels(sends)
        incoming, receive_sizes, receive_slots = self._parcels(receives)
        for (_, move), slot in zip(sends, send_slots, strict=True):
            slot.copy_(self._read(move.piece, move.box))
        work = dist.all_to_all_single(
            incoming, outgoing, receive_sizes, send_sizes, group=self._group, async_op=True
        )
        assert work is not None
        boxes = [move.box for _, move in receives]
        return _Round(work, list(zip(boxes, receive_slots, strict=True)), outgoing)

    def _parcels(self, moves: Sequence[tuple[int, Move]]) -> tuple[Tensor, list[int], list[Tensor]]:
        """For moves with their peers: a buffer, each peer's elements, and each move's slot."""
        sizes = [0] * self._group.size()
        offsets = []  # within the peer's parcel
        for peer, move in moves:
            offsets.append(sizes[peer])
            sizes[peer] += move.box.elements
        flat = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        parcels = flat.split(sizes)
        slots = [
            parcels[peer].narrow(0, offset, move.box.elements).view(move.box.shape)
            for (peer, move), offset in zip(moves, offsets, strict=True)
        ]
        return flat, sizes, slots


def _finish(round_: _Round, bucket: Mapping[str, Tensor]) -> None:
    round_.work.wait()
    for box, values in round_.arrivals:
        bucket[box.name][box.slices()].copy_(values)
