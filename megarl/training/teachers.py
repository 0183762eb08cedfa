"""The frozen models that the actor distils from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from megarl.config.teacher import Teacher
from megarl.data.packing import Pack
from megarl.kernels.head import Head
from megarl.kernels.head_torch import FORWARD_KL
from megarl.models.table import EMBEDDING, HEAD
from megarl.training.batch import Update
from megarl.training.network import Network


class Teachers:
    """A run's teachers. Each pack names the one that grades it."""

    def __init__(self, settings: Teacher, networks: Mapping[str, Network]) -> None:
        """`networks` go by their roles."""
        self.settings = settings
        self.networks = networks

    def of(self, pack: Pack) -> Network:
        assert pack.teacher is not None
        return self.networks[pack.teacher]

    def head(self, actor: Network, pack: Pack) -> Head:
        """The actor's head, set to give the exact KL to the pack's teacher."""
        estimator = FORWARD_KL if self.settings.loss == "forward_kl" else "exact"
        temperature = self.of(pack).head().temperature
        return replace(actor.head(estimator), reference_temperature=temperature)

    def flops(self, actor: Network, update: Update) -> float:
        """The FLOPs of the teachers' passes in an update, scaled from those of the actor's."""
        total = 0.0
        for role, network in self.networks.items():
            share = update.teacher_tokens.get(role, 0) / update.computed_tokens
            total += share * update.flops * network.spec.flops(1, 1) / actor.spec.flops(1, 1)
        return total

    @torch.no_grad()
    def summed_kl(self, actor: Network, windows: Iterable[Sequence[Pack]]) -> float:
        """The exact KL, summed over the rows of this rank's packs. A window has one teacher."""
        total = torch.zeros((), dtype=torch.float64, device=actor.device)
        for packs in windows:
            actor.groups.world.pulse.tick()
            theirs = self.of(packs[0]).factors(packs)
            # Only the last stage has factors.
            for pack, factors, own in zip(packs, theirs, actor.factors(packs), strict=False):
                targets = actor.upload(pack.targets)
                total += self.head(actor, pack).score(own.hidden, targets, factors).kl.sum()
        return total.item()


def graded_by(role: str, packs: Iterable[Pack]) -> list[Pack]:
    """One teacher's packs. Either every rank has some, or none has."""
    return [pack for pack in packs if pack.teacher == role]


@torch.no_grad()
def load_teacher(network: Network, stored_vocab: int) -> None:
    """Loads a teacher that was built with the actor's vocabulary, so that their shards align.

    The two differ only in padding. Rows that the actor lacks stay in the files. Those that the
    teacher lacks become its mean row, whose logit is the mean logit: no likely token.
    """
    known = min(stored_vocab, network.spec.vocab)
    tables = []
    for place, (entry, parameter) in enumerate(network.parameters):
        if entry.runs[0].name in (EMBEDDING, HEAD):
            shortened = replace(entry, runs=[entry.runs[0]._replace(length=known)])
            network.parameters[place] = (shortened, parameter)
            tables.append(parameter)
    network.load()
    if network.routes:  # the packs' routes are of the actor's experts
        network.routes.replays = False
    if known == network.spec.vocab:
        return
    shards = network.groups.tp
    for table in tables:
        row_sum = table.sum(0, dtype=torch.float32)  # the rows that weren't loaded are 0
        torch.distributed.all_reduce(row_sum, group=shards)
        table[max(known - shards.rank() * len(table), 0) :] = row_sum / known
