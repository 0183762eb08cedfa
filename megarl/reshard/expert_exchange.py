"""One member's side of the all-to-alls that an `ExpertPlan` lays out."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.reshard.expert_plan import ExpertPlan, Round, Transfer
from megarl.reshard.expert_weights import ExpertPart, ExpertWeights


class Parcels(NamedTuple):
    """One side of an all-to-all."""

    flat: Tensor
    sizes: list[int]  # for each member of the group


class RoundBuffers(NamedTuple):
    outgoing: Parcels
    incoming: Parcels


class ExpertExchange:
    """Packs and unpacks the buffers. The caller brings the transport."""

    def __init__(
        self, plan: ExpertPlan, member: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.plan = plan
        self.member = member
        self._dtype = dtype
        self._device = device
        self._sends = {each.receiver: each for each in plan.transfers if each.sender == member}
        self._receives = {each.sender: each for each in plan.transfers if each.receiver == member}
        # What a rank has for its own engine needs no buffer.
        self._local = self._sends.pop(member, None)
        self._receives.pop(member, None)

    def buffers(self, round_: Round, weights: ExpertWeights | None) -> RoundBuffers:
        """What this member sends, and room for what it receives. A replica has no `weights`."""
        outgoing = self._parcels(self._sends, round_)
        if weights:
            for part, slot in _slots(outgoing, self._sends, round_):
                slot.copy_(weights.view(part))
        return RoundBuffers(outgoing, self._parcels(self._receives, round_))

    def run(
        self, weights: ExpertWeights | None, all_to_all: Callable[[RoundBuffers], None]
    ) -> Iterator[tuple[ExpertPart, Tensor]]:
        """Runs every round, and yields the parts for this member's engine."""
        communicates = not self.plan.is_local
        for round_ in self.plan.rounds:
            if communicates:
                buffers = self.buffers(round_, weights)
                all_to_all(buffers)
                yield from _slots(buffers.incoming, self._receives, round_)
                del buffers  # before the next round allocates its own
            part = self._local.part(round_) if self._local else None
            if weights and part:
                yield part, weights.view(part)

    def _parcels(self, transfers: Mapping[int, Transfer], round_: Round) -> Parcels:
        sizes = [0] * self.plan.members
        for peer, part in _parts(transfers, round_):
            sizes[peer] = part.elements
        return Parcels(torch.empty(sum(sizes), dtype=self._dtype, device=self._device), sizes)


def _parts(transfers: Mapping[int, Transfer], round_: Round) -> Iterator[tuple[int, ExpertPart]]:
    for peer, transfer in transfers.items():
        part = transfer.part(round_)
        if part:
            yield peer, part


def _slots(
    parcels: Parcels, transfers: Mapping[int, Transfer], round_: Round
) -> Iterator[tuple[ExpertPart, Tensor]]:
    """Each part of a round, with its place in the buffer."""
    by_peer = parcels.flat.split(parcels.sizes)
    for peer, part in _parts(transfers, round_):
        yield part, by_peer[peer].view(part.shape)
