"""Starts groups ahead of their step, in runs whose samples may be stale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megarl.config.schema import Config, Stage
from megarl.data.summaries import Rows
from megarl.rewards.pool import check_failures
from megarl.rollout.backlog import Backlog
from megarl.rollout.dynamic import GroupFilter
from megarl.rollout.ledger import GROUP, Ledger, new_groups


class StepGroups(NamedTuple):
    """The groups that one step used up."""

    taken: list[int]  # to train on
    dropped: list[int]  # by dynamic sampling, since the step before


def training_groups(ids: Sequence[int], stage: Stage, config: Config) -> Rows:
    """The ledger's rows for groups that start in this stage."""
    size = (stage.samples_per_prompt or 1) + config.algorithm.has_greedy_baseline
    return new_groups(ids, size, stage.tokens)


class Admission:
    """The scheduler's `Feed`: it starts groups as the backlog allows, and keeps them for a step.

    Call it with the scheduler's lock held.
    """

    def __init__(
        self,
        config: Config,
        backlog: Backlog,
        group_filter: GroupFilter,
        ledger: Ledger,
    ) -> None:
        self._config = config
        self._backlog = backlog
        self._filter = group_filter
        self._ledger = ledger
        self.stage: Stage | None = None  # of the groups that start now. With None, none does
        self._dropped: list[int] = []

    @property
    def ready(self) -> int:
        """The number of scored groups that wait for the trainer."""
        return len(self._backlog.ready)

    def admit(self, running: int) -> Rows:
        """The groups that start now, given the number of samples yet to be generated."""
        if not self.stage:
            return np.empty(0, GROUP)
        group_size = self.stage.samples_per_prompt or 1
        samples_wanted = self._config.rollout.wanted_in_flight(self.stage) - running
        ids = self._backlog.admit(math.ceil(samples_wanted / group_size))
        return training_groups(ids, self.stage, self._config)

    def finish(self, groups: Rows) -> list[int]:
        """Marks scored groups as ready. Drops the uninformative ones, and returns those."""
        if not self.stage:  # a synchronous run
            return []
        groups = groups.compress(groups["id"] >= 0)  # the others are a validation's
        are_wanted = np.ones(len(groups), bool)
        if self._config.algorithm.dynamic_sampling.metric:
            are_wanted = self._filter.select(groups)
        dropped = [
            group
            for group, wanted in zip(groups["id"].tolist(), are_wanted.tolist(), strict=True)
            if not self._backlog.finish(group, wanted)
        ]
        self._dropped += dropped
        return dropped

    def take(self) -> StepGroups | None:
        """The next step's groups, or None while it must wait."""
        taken = self._backlog.take()
        if not taken:
            self._check_progress()
            return None
        dropped = self._dropped
        self._dropped = []
        return StepGroups(taken, dropped)

    def _check_progress(self) -> None:
        """Stops a run in which dynamic sampling drops too much for the step ever to fill."""
        # Failed rewards make groups uninformative, so they are the first cause to name.
        has_dropped_many = len(self._dropped) >= self._filter.prompts_per_round
        if has_dropped_many and self._ledger.problems(of_validation=False):
            done = self._ledger.finished()
            failures = [problem.score for problem in done.problems if problem.score]
            check_failures(failures, done.samples, self._config.reward)
        if self._backlog.left and self.ready < self._config.rollout.prompts_per_step:
            self._filter.check_round_limit()
