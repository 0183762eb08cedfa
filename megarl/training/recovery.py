"""After running out of GPU memory: the same update again, in smaller packs or with recompute.

Each token's weight already holds the counts of the whole update, so the gradient stays the same.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from megarl.data.packing import Pack, build_pack
from megarl.data.planning import bundle, plan_packs
from megarl.data.sample import ROUTES, Sample, Summary
from megarl.memory.plan import RECOMPUTE
from megarl.monitor.console import warn
from megarl.training.batch import Indices, Update
from megarl.training.network import Network

T = TypeVar("T")


class Recovery:
    """Repeats an update that ran out of memory. What it changes holds for the rest of the stage."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.retries = 0
        self.limit: int | None = None  # tokens in a pack

    def run(self, update: Update, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it fits in memory, and returns its result.

        `attempt` must start from zero, and exchange nothing between data-parallel ranks.
        """
        layout = self._network.groups.layout
        while True:
            if self.limit:
                _split_packs(update, self.limit)
            try:
                return attempt()
            except torch.OutOfMemoryError:
                # Ranks that share a model are inside its collectives, and can't be called back.
                if layout.dp < layout.ranks or layout.exchanges_tokens:
                    raise
                change = self._use_less_memory(update)
                if not change:
                    raise
            self.retries += 1
            rank = self._network.groups.world.rank
            warn(f"rank {rank} ran out of GPU memory, and repeats the update with {change}")
            gc.collect()
            torch.cuda.empty_cache()

    def _use_less_memory(self, update: Update) -> str | None:
        """Shrinks the packs, or else recomputes more. Says which, or None if neither is left."""
        largest_pack = max(len(pack.tokens) for pack in update.packs)
        lengths = [_length(sample) for samples in update.samples for sample in samples]
        longest_sample = max(lengths, default=largest_pack)
        longest_sample += -longest_sample % update.alignment
        network = self._network
        if largest_pack > longest_sample:
            smaller = largest_pack * 2 // 3
            self.limit = max(smaller - smaller % update.alignment, longest_sample)
            return f"packs of {self.limit} tokens"
        if network.recompute != RECOMPUTE[-1]:
            network.set_recompute(RECOMPUTE[RECOMPUTE.index(network.recompute) + 1])
            return f"recompute {network.recompute}"
        return None


class _Piece(NamedTuple):
    """A pack with its samples, as an update lists them."""

    pack: Pack
    members: Indices
    samples: list[Sample]


def _length(sample: Sample) -> int:
    """The tokens that a sample takes in a pack of its own."""
    return len(sample.prompt_ids) + len(sample.response_ids) - 1


def _split_packs(update: Update, limit: int) -> None:
    """Splits the packs above `limit` in place, so later epochs find the columns that this adds."""
    pieces: list[_Piece] = []
    for pack, members, samples in zip(update.packs, update.members, update.samples, strict=True):
        pieces += _pieces(_Piece(pack, members, samples), limit, update.alignment)
    update.packs[:] = [piece.pack for piece in pieces]
    update.members[:] = [piece.members for piece in pieces]
    update.samples[:] = [piece.samples for piece in pieces]


def _pieces(whole: _Piece, limit: int, alignment: int) -> Iterator[_Piece]:
    pack, members, samples = whole
    if len(pack.tokens) <= limit or len(samples) < 2:
        yield whole
        return
    samples = [_with_recorded_routes(sample, pack, i) for i, sample in enumerate(samples)]
    bundles = bundle([Summary.of(sample) for sample in samples], limit)
    lengths = [each.length for each in bundles]
    for chosen in plan_packs(lengths, costs=lengths, budget=limit):
        bundled = [bundles[b].members for b in chosen]
        order = [i for together in bundled for i in together]
        rows = np.concatenate([np.flatnonzero(pack.responses == i) for i in order])
        columns = {name: values[rows] for name, values in pack.columns.items()}
        laid_out = [[samples[i] for i in together] for together in bundled]
        smaller = build_pack(laid_out, columns, multiple=alignment)
        smaller.teacher = pack.teacher
        yield _Piece(smaller, members[order], [samples[i] for i in order])


def _with_recorded_routes(sample: Sample, pack: Pack, segment: int) -> Sample:
    """The sample with any routes that the trainer recorded for it, which only its pack has."""
    if pack.routes is None or ROUTES in sample.inputs:
        return sample
    tokens = pack.keys[pack.key_bounds[segment] : pack.key_bounds[segment + 1]]
    if not pack.routes.is_known[tokens].all():
        return sample
    return replace(sample, inputs=sample.inputs | {ROUTES: pack.routes.experts[tokens]})
