"""The staleness bound: which groups may start, and which of the finished ones a step takes.

A group that starts under version v must be trained on by step v + 1 + k. No group is admitted,
and no step taken, that would leave more groups due by some step than the steps until then hold.
So the bound never costs a sample.
"""

from collections import Counter, defaultdict

from megarl.data.sampler import Sampler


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
        self._ready_by_deadline = defaultdict[int, list[int]](list)
        self._unfinished = Counter[int]()  # the number of the others, for each deadline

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

    def admit(self, wanted: int) -> list[int]:
        """Starts `wanted` groups, or more if the next step needs them, within the bound."""
        deadline = min(self.version + 1 + self._staleness, self._last_step)
        room = (deadline - self._steps_taken) * self._groups_per_step - len(self._deadlines)
        needed = self._groups_per_step - len(self._deadlines)
        groups = self._sampler.take_groups(min(room, max(wanted, needed)))
        self._deadlines |= dict.fromkeys(groups, deadline)
        self._unfinished[deadline] += len(groups)
        return groups

    def finish(self, group: int, wanted: bool = True) -> bool:
        """Marks a group as ready, or drops it. Returns whether it stays.

        The run's very last group always stays, or the last step would have nothing.
        """
        deadline = self._deadlines[group]
        self._unfinished[deadline] -= 1
        if wanted or (len(self._deadlines) == 1 and not self.left):
            self.ready.add(group)
            self._ready_by_deadline[deadline].append(group)
        else:
            del self._deadlines[group]
        return group in self.ready

    def take(self) -> list[int] | None:
        """Removes and returns the next step's groups. Returns None while that step must wait."""
        step = self._steps_taken + 1
        size = min(self._groups_per_step, len(self._deadlines) + self.left)
        if len(self.ready) < size or not self._rest_fits_after(step, size):
            return None
        chosen: list[int] = []
        for _, groups in sorted(self._ready_by_deadline.items()):
            groups.sort()
            wanted = size - len(chosen)
            chosen += groups[:wanted]
            del groups[:wanted]
        for group in chosen:
            del self._deadlines[group]
        self.ready.difference_update(chosen)
        self._steps_taken = step
        self._ready_by_deadline.pop(step, None)  # no group is left with that deadline
        self._unfinished.pop(step, None)
        return sorted(chosen)

    def _rest_fits_after(self, step: int, size: int) -> bool:
        """Whether the later steps have room for all but the `size` most urgent ready groups."""
        ready = 0
        unfinished = 0
        for deadline in sorted({*self._unfinished, *self._ready_by_deadline}):
            ready += len(self._ready_by_deadline[deadline])
            unfinished += self._unfinished[deadline]
            due = unfinished + max(ready - size, 0)
            if due > max(deadline - step, 0) * self._groups_per_step:
                return False
        return True
