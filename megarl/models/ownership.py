"""Which part of a tensor a rank holds, and which rank supplies a part that several hold.

Loading fills what a rank holds. A weight sync and a checkpoint take what it owns.
"""

from typing import TYPE_CHECKING, NamedTuple

from megarl.models.entry import Entry

if TYPE_CHECKING:  # it imports Megatron
    from megarl.cluster.groups import ProcessGroups


class Place(NamedTuple):
    """A rank's position in one copy of the model."""

    tp_rank: int = 0
    pp_rank: int = 0

    @classmethod
    def of(cls, groups: "ProcessGroups") -> "Place":
        return cls(groups.tp.rank(), groups.pp.rank())


class Piece(NamedTuple):
    """`length` slices of the tensor `name` from `start`, found in a shard at `offset`."""

    name: str
    start: int
    length: int
    offset: int


def held(entry: Entry, place: Place) -> list[Piece]:
    """What is in this rank's shard of a parameter. Any rest is vocabulary padding."""
    if entry.shard_length is None:
        shard_start = 0
        shard_end = sum(run.length for run in entry.runs)
    else:
        shard_start = place.tp_rank * entry.shard_length
        shard_end = shard_start + entry.shard_length
    pieces = []
    run_start = 0
    for run in entry.runs:
        first = max(run_start, shard_start)
        last = min(run_start + run.length, shard_end)
        if first < last:
            start = run.start + first - run_start
            pieces.append(Piece(run.name, start, last - first, first - shard_start))
        run_start += run.length
    return pieces


def owned(entry: Entry, place: Place) -> list[Piece]:
    """What this rank supplies of a parameter that it has: in a model copy, each element once."""
    is_tp_copy = entry.shard_length is None and place.tp_rank > 0
    is_tied_copy = entry.tied and place.pp_rank > 0
    if is_tp_copy or is_tied_copy:
        return []
    return held(entry, place)
