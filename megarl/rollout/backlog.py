"""The staleness bound: which groups may start, and which of the finished ones a step takes.

A group that starts under version v must be trained on by step v + 1 + k. No group is admitted,
and no step taken, that would leave more groups due by some step than the steps until then hold.
So the bound never costs a sample.
"""

from collections.abc import Iterable

from megarl.data.sampler import Draw, Sampler


class Backlog:
    """The groups that have started and that no step has taken, each with its deadline."""

    def __init__(
        self, sampler: Sampler, groups_per_step: int, staleness: int, last_step: int
    ) -> None:
        self._sampler = sampler
        self._groups_per_step = groups_per_step
        self._staleness = staleness
        self._last_step = last_step
        self.version = 0  # of the engines' weights
        self._steps_taken = 0  # the last step that has its groups
        self._deadlines: dict[int, int] = {}  # for each group, the last step that may train on it
        self.ready: set[int] = set()  # the groups that have finished

    @property
    def pending(self) -> list[int]:
        """All its groups, finished or not."""
        return sorted(self._deadlines)

    @property
    def left(self) -> int:
        """The number of prompts that have yet to start."""
        return self._sampler.left

    def set_version(self, version: int) -> None:
        """Records that the engines have the weights of this step."""
        self.version = version
        self._steps_taken = max(self._steps_taken, version)

    def admit(self, wanted: int) -> list[Draw]:
        """Starts `wanted` groups, or more if the next step needs them, within the bound."""
        deadline = min(self.version + 1 + self._staleness, self._last_step)
        room = (deadline - self._steps_taken) * self._groups_per_step - len(self._deadlines)
        needed = self._groups_per_step - len(self._deadlines)
        draws = self._sampler.take(min(room, max(wanted, needed)))
        self._deadlines |= {draw.group: deadline for draw in draws}
        return draws

    def finish(self, group: int, wanted: bool = True) -> bool:
        """Marks a group as ready, or drops it. Returns whether it stays.

        The run's very last group always stays, or the last step would have nothing.
        """
        is_last = len(self._deadlines) == 1 and not self.left
        if wanted or is_last:
            self.ready.add(group)
        else:
            del self._deadlines[group]
        return group in self.ready

    def take(self) -> list[int] | None:
        """Removes and returns the next step's groups. Returns None while that step must wait."""
        step = self._steps_taken + 1
        size = min(self._groups_per_step, len(self._deadlines) + self.left)
        by_urgency = sorted(self.ready, key=lambda group: (self._deadlines[group], group))
        chosen = set(by_urgency[:size])
        rest = {group: last for group, last in self._deadlines.items() if group not in chosen}
        if len(chosen) < size or not self._fit_after(step, rest.values()):
            return None
        self._deadlines = rest
        self.ready = self.ready - chosen
        self._steps_taken = step
        return sorted(chosen)

    def _fit_after(self, step: int, deadlines: Iterable[int]) -> bool:
        """Whether the steps after `step` have room for groups with these deadlines."""
        return all(
            groups_due <= (deadline - step) * self._groups_per_step
            for groups_due, deadline in enumerate(sorted(deadlines), 1)
        )
