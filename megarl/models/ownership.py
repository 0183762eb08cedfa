"""Which part of a tensor a rank holds, and which rank supplies a part that several hold.

Loading fills what a rank holds. A weight sync and a checkpoint take what it owns.

One copy of the dense parameters is spread over TP x PP ranks (`ProcessGroups.model`), and one copy
of the experts over ETP x EP x PP ranks (`ProcessGroups.expert_model`).
"""

from typing import TYPE_CHECKING, NamedTuple

from megarl.models.entry import PADDING, Entry

if TYPE_CHECKING:  # it imports Megatron
    from megarl.cluster.groups import ProcessGroups

Index = tuple[int | slice, ...]


class Place(NamedTuple):
    """A rank's position in one copy of the model."""

    tp_rank: int = 0
    pp_rank: int = 0
    ep_rank: int = 0
    etp_rank: int = 0

    @classmethod
    def of(cls, groups: "ProcessGroups") -> "Place":
        return cls(groups.tp.rank(), groups.pp.rank(), groups.ep.rank(), groups.etp.rank())


class Piece(NamedTuple):
    """`length` slices of the tensor `name` from `start`, found in a shard at `offset`.

    In a stack of experts, all three count within the matrix of `expert`.
    """

    name: str
    start: int
    length: int
    offset: int
    expert: int | None = None  # its number in the layer


def in_tensor(entry: Entry, piece: Piece) -> Index:
    """Where a piece lies in its Hugging Face tensor."""
    index = _slices(entry.dim, piece.start, piece.length)
    if piece.expert is not None and entry.stack is not None and entry.stack.fused:
        return (piece.expert, *index)
    return index


def in_shard(entry: Entry, piece: Piece) -> Index:
    """Where a piece lies in the shard of a rank that holds it."""
    index = _slices(entry.dim, piece.offset, piece.length)
    if piece.expert is not None and entry.stack is not None:
        return (piece.expert % entry.stack.local, *index)
    return index


def _slices(dim: int, start: int, length: int) -> Index:
    return (*[slice(None)] * dim, slice(start, start + length))


def held(entry: Entry, place: Place) -> list[Piece]:
    """What is in this rank's shard of a parameter. Any rest is vocabulary padding."""
    if entry.stack is None:
        return _pieces(entry, place.tp_rank)
    first = place.ep_rank * entry.stack.local
    pieces = _pieces(entry, place.etp_rank)
    return [
        piece._replace(name=piece.name.format(expert=expert), expert=expert)
        for expert in range(first, first + entry.stack.local)
        for piece in pieces
    ]


def _pieces(entry: Entry, rank: int) -> list[Piece]:
    """The parts of an entry's runs that fall to one of the ranks that cut them."""
    if entry.shard_length is None:
        shard_start = 0
        shard_end = sum(run.length for run in entry.runs)
    else:
        shard_start = rank * entry.shard_length
        shard_end = shard_start + entry.shard_length
    pieces = []
    run_start = 0
    for run in entry.runs:
        first = max(run_start, shard_start)
        last = min(run_start + run.length, shard_end)
        if first < last and run.name != PADDING:
            start = run.start + first - run_start
            pieces.append(Piece(run.name, start, last - first, first - shard_start))
        run_start += run.length
    return pieces


def owned(entry: Entry, place: Place) -> list[Piece]:
    """What this rank supplies of a parameter that it has: in a model copy, each element once."""
    rank = place.etp_rank if entry.stack else place.tp_rank
    is_tp_copy = entry.shard_length is None and rank > 0
    is_tied_copy = entry.tied and place.pp_rank > 0
    if is_tp_copy or is_tied_copy:
        return []
    return held(entry, place)
