"""After running out of GPU memory: the same update again, in smaller packs or with recompute.

Each token's weight already holds the counts of the whole update, so the gradient stays the same.
"""

import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from megarl.data.packing import Pack, build_pack
from megarl.data.planning import bundle, plan_packs
from megarl.data.sample import Sample, Summary
from megarl.memory.plan import RECOMPUTE
from megarl.monitor.console import warn
from megarl.training.batch import Indices, Update
from megarl.training.network import Network

T = TypeVar("T")


class Recovery:
    """What it had to give up, it gives up for the rest of the stage."""

    def __init__(self, network: Network) -> None:
        self._network, self.retries = network, 0
        self.limit: int | None = None  # tokens in a pack

    def run(self, update: Update, attempt: Callable[[], T]) -> T:
        """`attempt` must start from zero, and exchange nothing between data-parallel ranks."""
        layout = self._network.groups.layout
        while True:
            if self.limit:
                _split(update, self.limit)
            try:
                return attempt()
            except torch.OutOfMemoryError:
                # Ranks that share a model are inside its collectives, and can't be called back.
                if layout.dp < layout.ranks or not (change := self._give_way(update)):
                    raise
            self.retries += 1
            rank = self._network.groups.world.rank
            warn(f"rank {rank} ran out of GPU memory, and repeats the update with {change}")
            gc.collect()
            torch.cuda.empty_cache()

    def _give_way(self, update: Update) -> str | None:
        network, largest = self._network, max(len(pack.tokens) for pack in update.packs)
        longest = max((_length(s) for samples in update.samples for s in samples), default=largest)
        if largest > longest:
            self.limit = max(largest * 2 // 3, longest)
            return f"packs of {self.limit} tokens"
        if network.recompute != RECOMPUTE[-1]:
            network.set_recompute(RECOMPUTE[RECOMPUTE.index(network.recompute) + 1])
            return f"recompute {network.recompute}"
        return None


def _length(sample: Sample) -> int:
    return len(sample.prompt_ids) + len(sample.response_ids) - 1


def _split(update: Update, limit: int) -> None:
    """In place, so that later epochs find the columns that this one adds."""
    old = zip(update.packs, update.members, update.samples, strict=True)
    new = [piece for whole in old for piece in _pieces(*whole, limit)]
    update.packs[:], update.members[:], update.samples[:] = zip(*new, strict=True)


def _pieces(
    pack: Pack, members: Indices, samples: list[Sample], limit: int
) -> Iterator[tuple[Pack, Indices, list[Sample]]]:
    if len(pack.tokens) <= limit or len(samples) < 2:
        yield pack, members, samples
        return
    bundles = bundle([Summary.of(sample) for sample in samples], limit)
    for part in plan_packs([b.length for b in bundles], [b.length for b in bundles], 1, limit)[0]:
        order = [i for b in part for i in bundles[b].members]
        rows = np.concatenate([np.flatnonzero(pack.responses == i) for i in order])
        columns = {name: values[rows] for name, values in pack.columns.items()}
        smaller = build_pack([[samples[i] for i in bundles[b].members] for b in part], columns)
        yield smaller, members[order], [samples[i] for i in order]
