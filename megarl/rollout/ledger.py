"""The progress of all ranks' groups, as arrays. A group goes by its `Order.id`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megarl.data.episode import Course
from megarl.data.summaries import Rows
from megarl.rewards.score import Score

# A group's scored responses, or those of them that one rank has.
_SUMS = {
    "scored": np.int64,
    "rewarded": np.int64,  # of those: not left out
    "cut": np.int64,  # at the length limit
    "reward": np.float64,  # of the rewarded
}
_EXTREMES = {"lowest": np.float64, "highest": np.float64}  # of dynamic sampling's metric
PART = np.dtype([("id", np.int64), *_SUMS.items(), *_EXTREMES.items()])
GROUP = np.dtype([*PART.descr, ("size", np.int32), ("max_tokens", np.int32)])
# What one replica's responses did in a round.
COUNTS = np.dtype(
    [
        ("replica", np.int32),
        ("generated", np.int32),  # responses that got their last token
        ("validated", np.int32),  # those of them that are a validation's
        ("scored", np.int32),
        ("tokens", np.int64),  # of the generated, but for a validation's
        ("reward_seconds", np.float64),
    ]
)


class Problem(NamedTuple):
    """What went wrong with one response."""

    group: int
    where: str  # its row
    score: Score | None  # if its reward failed
    course: Course | None  # if its episode failed
    invalid: dict[str, float]  # extras that aren't finite, each the first time that a rank sees it


class Progress(NamedTuple):
    """What one rank or several have finished in a round."""

    counts: Rows  # of `COUNTS`
    parts: Rows  # of `PART`, each once it is all scored
    problems: list[Problem]


class Tally(NamedTuple):
    """Some groups that are all scored."""

    groups: Rows  # of `GROUP`
    problems: list[Problem]

    @property
    def samples(self) -> int:
        return int(self.groups["size"].sum())


def new_groups(ids: ArrayLike, size: int, max_tokens: int) -> Rows:
    """Groups that have yet to start."""
    groups = np.zeros(np.size(ids), GROUP)
    groups["id"] = ids
    groups["size"] = size
    groups["max_tokens"] = max_tokens
    groups["lowest"] = math.inf
    groups["highest"] = -math.inf
    return groups


class Ledger:
    """The groups from their admission until a step or a validation collects them."""

    def __init__(self) -> None:
        self._groups = np.empty(0, GROUP)  # in the order of their ids
        self._ids = np.empty(0, np.int64)
        self._problems: list[Problem] = []
        self.samples = 0  # of its groups for training

    def add(self, groups: Rows) -> None:
        self._groups = np.concatenate([self._groups, groups])
        self._ids = np.concatenate([self._ids, groups["id"]])
        if (self._ids[1:] < self._ids[:-1]).any():
            order = self._ids.argsort(kind="stable")
            self._groups = self._groups.take(order)
            self._ids = self._ids[order]
        self.samples += _training_samples(groups)

    def record(self, progress: Progress) -> Rows:
        """Returns the groups that this has completed."""
        self._problems += progress.problems
        parts = progress.parts
        groups = self._groups
        if not len(parts):
            return groups[:0]
        places = self._ids.searchsorted(parts["id"])
        for name in _SUMS:
            np.add.at(groups[name], places, parts[name])
        np.minimum.at(groups["lowest"], places, parts["lowest"])
        np.maximum.at(groups["highest"], places, parts["highest"])
        done = np.sort(places[groups["scored"][places] == groups["size"][places]])
        return groups.take(done[np.diff(done, prepend=-1) > 0])  # each once

    def problems(self, of_validation: bool) -> list[Problem]:
        """Those of its groups for validation, or else of those for training."""
        return [problem for problem in self._problems if (problem.group < 0) == of_validation]

    def finished(self) -> Tally:
        """Its groups for training that are all scored."""
        groups = self._groups
        return self._tally((groups["scored"] == groups["size"]) & (self._ids >= 0))

    def take(self, ids: Sequence[int]) -> Tally:
        """Removes and returns these groups."""
        is_taken = np.zeros(len(self._ids), bool)
        is_taken[self._ids.searchsorted(np.array(ids, np.int64))] = True
        tally = self._tally(is_taken)
        self._problems = self._tally(~is_taken).problems
        self._groups = self._groups.compress(~is_taken)
        self._ids = self._ids[~is_taken]
        self.samples -= _training_samples(tally.groups)
        return tally

    def _tally(self, chosen: Rows) -> Tally:
        places = self._ids.searchsorted(np.array([each.group for each in self._problems], np.int64))
        problems = [self._problems[i] for i in np.flatnonzero(chosen[places])]
        return Tally(self._groups.compress(chosen), problems)


def _training_samples(groups: Rows) -> int:
    return int(groups["size"][groups["id"] >= 0].sum())
