"""Who sends which boxes of the dense tensors to whom, among the ranks of one copy of the model."""

import math
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from megarl.models.entry import Shape
from megarl.reshard.buckets import plan_buckets
from megarl.reshard.engine_cuts import Cut
from megarl.reshard.expert_weights import nth_part


class Box(NamedTuple):
    """A block of a whole tensor."""

    name: str
    ranges: tuple[range, ...]  # one for each dimension

    @classmethod
    def whole(cls, name: str, shape: Shape) -> "Box":
        return cls(name, tuple(map(range, shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.ranges))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def slices(self, outer: "Box | None" = None) -> tuple[slice, ...]:
        """Where it lies in the whole tensor, or in a box around it."""
        starts = [each.start for each in outer.ranges] if outer else [0] * len(self.ranges)
        return tuple(
            slice(own.start - start, own.stop - start)
            for own, start in zip(self.ranges, starts, strict=True)
        )

    def within(self, dim: int, limits: range) -> "Box":
        own = self.ranges[dim]
        common = range(max(own.start, limits.start), min(own.stop, limits.stop))
        return Box(self.name, (*self.ranges[:dim], common, *self.ranges[dim + 1 :]))

    def in_round(self, index: int, rounds: int) -> "Box":
        """Its rows that move in one of a bucket's rounds."""
        rows = self.ranges[0]
        part = nth_part(len(rows), index, rounds)
        return self.within(0, rows[part.start : part.stop])


class Move(NamedTuple):
    """What an engine rank needs of a piece that a trainer rank owns."""

    sender: int
    receiver: int
    piece: Box
    box: Box


class BucketPlan(NamedTuple):
    """One member's part in a bucket, which takes `rounds` all-to-alls."""

    shapes: dict[str, Shape]
    moves: list[Move]  # from it or to it. All members list theirs in the same order
    rounds: int
    unowned: list[str]  # no rank supplies these


@lru_cache(maxsize=4)
def dense_plan(
    shapes: tuple[tuple[str, Shape], ...],
    pieces: tuple[tuple[Box, ...], ...],
    cuts: tuple[tuple[str, Cut], ...],
    engine_ranks: tuple[int, ...],
    member: int,
    limit: int,
) -> list[BucketPlan]:
    """`pieces` and `engine_ranks` have an item for each member, and `limit` is a bucket's elements.

    In a round, a member sends at most about half of `limit`, and receives as much.
    """
    shape_of = dict(shapes)
    cut_of = dict(cuts)
    owners = defaultdict[str, list[tuple[int, Box]]](list)
    for sender, own in enumerate(pieces):
        for piece in own:
            owners[piece.name].append((sender, piece))

    plans = []
    for names in plan_buckets({name: math.prod(shape) for name, shape in shapes}, limit):
        moves = [
            move
            for name in names
            for sender, piece in owners[name]
            for move in _moves(sender, piece, cut_of.get(name), engine_ranks)
        ]
        plans.append(
            BucketPlan(
                {name: shape_of[name] for name in names},
                [move for move in moves if member in (move.sender, move.receiver)],
                rounds=math.ceil(2 * _heaviest_load(moves) / limit),
                unowned=[name for name in names if not owners[name]],
            )
        )
    return plans


def _moves(sender: int, piece: Box, cut: Cut | None, engine_ranks: tuple[int, ...]) -> list[Move]:
    moves = []
    for receiver, engine_rank in enumerate(engine_ranks):
        box = piece.within(cut.dim, cut.parts[engine_rank]) if cut else piece
        if box.elements:
            moves.append(Move(sender, receiver, piece, box))
    return moves


def _heaviest_load(moves: list[Move]) -> int:
    """The most elements that one member sends to others, or receives from them."""
    sent = Counter[int]()
    received = Counter[int]()
    for move in moves:
        if move.sender != move.receiver:
            sent[move.sender] += move.box.elements
            received[move.receiver] += move.box.elements
    return max([0, *sent.values(), *received.values()])
