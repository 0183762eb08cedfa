"""The staleness bound: which groups may start, and which of the finished ones a step takes.

A group that starts under version v must be trained on by step v + 1 + k. No group is admitted,
and no step taken, that would leave more groups due by some step than the steps until then hold.
So the bound never costs a sample.
"""

from megarl.data.sampler import Draw, Sampler


class Backlog:
    def __init__(self, sampler: Sampler, per_step: int, staleness: int, last_step: int) -> None:
        self._sampler, self._per_step = sampler, per_step
        self._staleness, self._last_step = staleness, last_step
        self.version = self._taken = 0  # of the engines' weights; the last step that has its groups
        self._due: dict[int, int] = {}  # for each group under way, its last step
        self.ready: set[int] = set()

    @property
    def pending(self) -> list[int]:
        return sorted(self._due)

    @property
    def left(self) -> int:
        """Prompts that have yet to start."""
        return self._sampler.left

    def set_version(self, version: int) -> None:
        self.version, self._taken = version, max(self._taken, version)

    def admit(self, most: int) -> list[Draw]:
        """Whatever `most` is, the next step gets all that it needs."""
        due = min(self.version + 1 + self._staleness, self._last_step)
        room = (due - self._taken) * self._per_step - len(self._due)
        draws = self._sampler.take(min(room, max(most, self._per_step - len(self._due))))
        self._due |= {draw.group: due for draw in draws}
        return draws

    def finish(self, group: int, wanted: bool = True) -> bool:
        """Whether it stays. The very last one does, or the last step would have nothing."""
        if wanted or (len(self._due) == 1 and not self.left):
            self.ready.add(group)
        else:
            del self._due[group]
        return group in self.ready

    def take(self) -> list[int] | None:
        """The next step's groups, or None while it must wait."""
        step, size = self._taken + 1, min(self._per_step, len(self._due) + self.left)
        chosen = set(sorted(self.ready, key=lambda group: (self._due[group], group))[:size])
        rest = sorted(due for group, due in self._due.items() if group not in chosen)
        expires = any(n > (due - step) * self._per_step for n, due in enumerate(rest, 1))
        if len(chosen) < size or expires:
            return None
        self._due = {group: due for group, due in self._due.items() if group not in chosen}
        self.ready, self._taken = self.ready - chosen, step
        return sorted(chosen)
