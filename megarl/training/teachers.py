"""The frozen models that the actor distils from, and which of them grades each token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.distillation import TEACHER_COLUMN
from megarl.config.teacher import Teacher
from megarl.data.packing import Pack
from megarl.kernels.head import Head, Reference
from megarl.kernels.head_torch import FORWARD_KL, Factors
from megarl.models.table import EMBEDDING, HEAD
from megarl.training.batch import Update
from megarl.training.network import Network

_NUMBER = "teacher_number"  # the column that says which teacher grades a row


class Comparison(NamedTuple):
    """Some of a pack's rows, and what the head compares them with."""

    rows: slice | Tensor
    head: Head
    reference: Reference


class Teachers:
    """Every teacher runs on every pack, so that all ranks make the same passes."""

    def __init__(self, settings: Teacher, networks: Sequence[Network]) -> None:
        """`networks` are in the order of `settings.paths`."""
        self.settings = settings
        self.networks = networks

    def assign(self, update: Update) -> None:
        """Gives each row its teacher, and that one's log-prob if their passes have run."""
        if len(self.networks) == 1:
            return
        for pack, samples in zip(update.packs, update.samples, strict=True):
            of_samples = [self.settings.number_for(sample.data_source) for sample in samples]
            numbers = np.array(of_samples, np.intp)[pack.responses]
            pack.columns[_NUMBER] = numbers.astype(np.float32)
            if TEACHER_COLUMN in pack.columns:
                by_teacher = np.stack([pack.columns.pop(role) for role in self.settings.roles])
                pack.columns[TEACHER_COLUMN] = by_teacher[numbers, np.arange(len(numbers))]

    def cost_beside(self, actor: Network) -> float:
        """The FLOPs of all teachers' passes over a token, in forward passes of the actor."""
        return sum(each.spec.flops(1, 1) for each in self.networks) / actor.spec.flops(1, 1)

    def comparison(self, number: int, actor: Network, pack: Pack, factors: Factors) -> Comparison:
        """The exact KL of the rows that one teacher grades. `factors` are its logits of all."""
        estimator = FORWARD_KL if self.settings.loss == "forward_kl" else "exact"
        temperature = self.networks[number].head().temperature
        head = replace(actor.head(estimator), reference_temperature=temperature)
        if len(self.networks) == 1:
            return Comparison(slice(None), head, factors)
        rows = actor.upload(np.flatnonzero(pack.columns[_NUMBER] == number))
        return Comparison(rows, head, Factors(factors.hidden[rows], factors.weight))

    @torch.no_grad()
    def summed_kl(self, number: int, actor: Network, windows: Iterator[Sequence[Pack]]) -> float:
        """The exact KL to one teacher, summed over its rows in this rank's packs."""
        total = torch.zeros((), dtype=torch.float64, device=actor.device)
        for packs in windows:
            actor.groups.world.pulse.tick()
            theirs = self.networks[number].factors(packs)
            # Only the last stage has factors.
            for pack, factors, own in zip(packs, theirs, actor.factors(packs), strict=False):
                rows, head, reference = self.comparison(number, actor, pack, factors)
                targets = actor.upload(pack.targets)
                total += head.score(own.hidden[rows], targets[rows], reference).kl.sum()
        return total.item()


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
