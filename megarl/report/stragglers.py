"""Replicas that are steadily slower than their peers, beyond what their work explains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.report.run import Column, PaceRow, Run

SLOWER = 1.15  # times as long as the work explains
WINDOWS = 5  # of steps. A straggler is slower in all but one


@dataclass(frozen=True)
class Straggler:
    name: str
    slowdown: float  # at least so many times as long as its peers would take
    steps: int

    def __str__(self) -> str:
        return (
            f"Straggler: {self.name} took at least {self.slowdown:.2f}× as long as its peers would "
            f"for its work, over {self.steps} steps. Run `megarl doctor`, or leave that host out."
        )


def find_stragglers(run: Run) -> list[Straggler]:
    """The replicas that are slow in the `judged_paces`, the slowest first."""
    found = [each for steps in judged_paces(run).values() for each in _judge(steps)]
    return sorted(found, key=lambda straggler: -straggler.slowdown)


def judged_paces(run: Run) -> dict[str, list[dict[str, PaceRow]]]:
    """The newest start's detailed steps, for each kind of replica that has enough to judge."""
    warm = set(run.steps[run.warmed_up() & (run.steps >= max(run.launches))])
    records = [record for record in run.detailed if record.step in warm]
    paces = {
        kind: [record.paces[kind] for record in records if record.paces.get(kind)]
        for kind in ("trainer", "engine")
    }
    return {kind: steps for kind, steps in paces.items() if len(steps) >= WINDOWS}


def _judge(steps: Sequence[dict[str, PaceRow]]) -> list[Straggler]:
    names = list(steps[-1])
    absent = (0.0,) * len(steps[-1][names[0]])  # as while a replica restarts
    table = np.array([[step.get(name, absent) for name in names] for step in steps])
    windows = [_slowdowns(part.sum(axis=0)) for part in np.array_split(table, WINDOWS)]
    steady = np.sort(windows, axis=0)[1]
    return [
        Straggler(name, float(slowdown), len(steps))
        for name, slowdown in zip(names, steady, strict=True)
        if slowdown >= SLOWER
    ]


def _slowdowns(rows: Column) -> Column:
    """Each replica's median slowdown against the others. A row is its seconds, then its work.

    Time is a weighted sum of the counts. Whatever the weights are, the ratio of equally fast
    replicas' times can't pass the largest ratio of their counts.
    """
    slowdowns = np.zeros(len(rows))
    seconds = rows[:, 0]
    counts = np.maximum(rows[:, 1:], 1)
    active = np.flatnonzero(seconds)
    for index in active:
        peers = active[active != index]
        if len(peers):
            explained = (counts[index] / counts[peers]).max(axis=1)
            slowdowns[index] = np.median(seconds[index] / seconds[peers] / explained)
    return slowdowns
