"""A step's samples as one rank holds them: in packs, and as whole responses when asked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from megarl.algorithms.advantages import Array
from megarl.cluster.groups import ProcessGroups
from megarl.data.packing import Pack
from megarl.data.sample import Sample
from megarl.data.summaries import Summaries

Indices = NDArray[np.intp]
# Where the old policy's log-probs come from: the update's own pass, an earlier one, or the engine.
Old = Literal["own", "trainer", "engine"]
_PLACED_NUMBER = np.dtype([("place", np.intp), ("number", np.float64)])


@dataclass(frozen=True)
class Update:
    """The input of one optimizer step. The counts are over all ranks."""

    packs: list[Pack]  # this rank's
    members: list[Indices]  # each pack's lines, by their place among the step's
    samples: list[list[Sample]]  # each pack's lines themselves
    old: Old  # whose log-probs are the old policy's
    response_tokens: int
    computed_tokens: int  # of those; the rest have no gradient
    flops: float  # of one forward pass
    skipped_entropy: float  # the sum over the rest, estimated from the engine's log-probs
    teacher_tokens: dict[str | None, int]  # the computed tokens, by the role of their teacher
    has_episode_lines: bool  # whether a response has several lines, which packs may part
    alignment: int  # a rank's share of each pack's tokens is a multiple of this


@dataclass(frozen=True)
class Batch:
    """A step's samples, packed into updates.

    Every rank must call each method. A list of arrays has one for each of the `own` responses.
    """

    groups: ProcessGroups
    summaries: Summaries  # of all ranks' samples
    lengths: Indices  # of all responses
    own: Indices  # the samples that this rank's data-parallel replica trains on
    advantages: Array | None  # of all responses, if they were known before packing
    updates: list[Update]
    critic_updates: list[Update]
    line_lengths: Indices  # as `lengths` and `own`, but with each line of an episode apart
    own_lines: Indices

    def lacking(self, column: str) -> list[Update]:
        """The actor's updates for which a forward pass must fill this column."""
        if column == "old":
            return [update for update in self.updates if update.old == "trainer"]
        return self.updates

    def read(self, column: str) -> list[Array]:
        """Puts a column together from the CP ranks of the last stage."""
        groups = self.groups
        flat = np.zeros(self.lengths[self.own].sum(), np.float32)
        if groups.pp.rank() == groups.layout.pp - 1:
            for pack, slots in self._slots(self.updates):
                flat[slots] = pack.columns[column]
        for group in (groups.cp, groups.pp):
            if group.size() > 1 and len(flat):
                whole = torch.from_numpy(flat).to(groups.world.device)
                torch.distributed.all_reduce(whole, group=group)
                flat = whole.cpu().numpy()
        return np.split(flat.astype(np.float64), self.lengths[self.own].cumsum())[:-1]

    def write(self, column: str, arrays: Sequence[Array], updates: Sequence[Update]) -> None:
        """Puts a value for each trained token into these updates' packs."""
        flat = np.concatenate([np.empty(0), *arrays], dtype=np.float32)
        for pack, slots in self._slots(updates):
            pack.columns[column] = flat[slots]

    def each(self, reduce: Callable[[Array], float], arrays: Sequence[Array]) -> Array:
        """One number for every response of the step, whichever rank has it."""
        numbers = np.zeros(len(self.lengths))
        own = np.empty(len(self.own), _PLACED_NUMBER)
        own["place"] = self.own
        own["number"] = [reduce(array) for array in arrays]
        # The other ranks of a data-parallel replica have the same numbers.
        speaks = self.groups.reports and self.groups.cp.rank() == 0
        found = self.groups.world.join(own if speaks else own[:0])
        numbers[found["place"]] = found["number"]
        return numbers

    def moments(self, arrays: Sequence[Array]) -> tuple[float, float]:
        """The mean and the sample variance over all the step's tokens."""
        tokens = self.lengths.sum()
        mean = self.each(np.sum, arrays).sum() / tokens
        squares = self.each(lambda x: np.square(x - mean).sum(), arrays).sum()
        return mean, squares / max(tokens - 1, 1)

    def whiten(self, arrays: Sequence[Array]) -> list[Array]:
        """Shifts and scales the arrays to mean 0 and variance 1 over all the step's tokens."""
        mean, variance = self.moments(arrays)
        return [(x - mean) / np.sqrt(variance + 1e-8) for x in arrays]

    def _slots(self, updates: Sequence[Update]) -> Iterator[tuple[Pack, Indices]]:
        """Each pack, with the places of its rows among the `own` responses laid end to end."""
        lengths = self.line_lengths
        ends = np.zeros_like(lengths)
        ends[self.own_lines] = lengths[self.own_lines].cumsum()
        for update in updates:
            for pack, members in zip(update.packs, update.members, strict=True):
                shifts = ends[members] - lengths[members].cumsum()
                yield pack, pack.places + shifts[pack.responses]
