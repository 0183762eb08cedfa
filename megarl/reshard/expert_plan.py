"""Who sends which experts to whom in a weight sync.

An engine rank gets each element that it holds once, from one copy of the trainer's experts. The
sync runs in rounds of one all-to-all each. Every round has the same senders and receivers, and
moves a slice of the hidden size of one matrix, so that any bucket size can be met.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megarl.reshard.expert_weights import MATRICES, ExpertPart, ExpertShard, Matrix


class Holder(NamedTuple):
    """What a trainer rank has of the experts."""

    layers: tuple[int, ...]  # those of its pipeline stage
    shard: ExpertShard


class Round(NamedTuple):
    step: int  # each stage sends its first expert layer at step 0, and so on
    matrix: Matrix
    hidden: range


class Transfer(NamedTuple):
    """What one member of a process group has for another, or for itself."""

    sender: int
    receiver: int
    layers: tuple[int, ...]
    shard: ExpertShard

    def part(self, round_: Round) -> ExpertPart | None:
        """What moves in this round. A stage with fewer layers has nothing for the last ones."""
        if round_.step >= len(self.layers):
            return None
        return ExpertPart(self.layers[round_.step], round_.matrix, self.shard, round_.hidden)


@dataclass(frozen=True)
class ExpertPlan:
    members: int  # of the process group
    transfers: list[Transfer]
    rounds: list[Round]

    @property
    def is_local(self) -> bool:
        """Whether every rank already has all that its engine holds."""
        return all(transfer.sender == transfer.receiver for transfer in self.transfers)


@cache
def colocated_plan(
    holders: tuple[Holder, ...], wanted: tuple[ExpertShard, ...], hidden: int, limit: int
) -> ExpertPlan:
    """Among the `holders` of one copy, each of whose engines holds its shard in `wanted`.

    In a round, no rank sends more than `limit` elements, or receives more.
    """
    return _plan(len(holders), _transfers(holders, wanted, first=0), hidden, limit)


@cache
def split_plan(
    holders: tuple[Holder, ...], replica: tuple[ExpertShard, ...], hidden: int, limit: int
) -> ExpertPlan:
    """Among the `holders` of one copy, followed by the ranks of one replica."""
    transfers = _transfers(holders, replica, first=len(holders))
    return _plan(len(holders) + len(replica), transfers, hidden, limit)


def _transfers(
    holders: Sequence[Holder], wanted: Sequence[ExpertShard], first: int
) -> list[Transfer]:
    """What brings the members from `first` on their shards in `wanted`."""
    transfers = []
    for receiver, shard in enumerate(wanted, first):
        for sender, holder in enumerate(holders):
            common = holder.shard.overlap(shard)
            if holder.layers and common.size:
                transfers.append(Transfer(sender, receiver, holder.layers, common))
    return transfers


def _plan(members: int, transfers: list[Transfer], hidden: int, limit: int) -> ExpertPlan:
    width = max(limit // _heaviest_load(transfers), 1)
    slices = [range(start, min(start + width, hidden)) for start in range(0, hidden, width)]
    steps = max(len(transfer.layers) for transfer in transfers)
    rounds = [
        Round(step, matrix, columns)
        for step in range(steps)
        for matrix in MATRICES
        for columns in slices
    ]
    return ExpertPlan(members, transfers, rounds)


def _heaviest_load(transfers: Iterable[Transfer]) -> int:
    """The most neurons that one member sends or receives in a round, and at least 1."""
    sent = Counter[int]()
    received = Counter[int]()
    for transfer in transfers:
        if transfer.sender != transfer.receiver:
            sent[transfer.sender] += transfer.shard.size
            received[transfer.receiver] += transfer.shard.size
    return max([1, *sent.values(), *received.values()])
