"""Counts the rewards that failed, warns of them, and stops a run that has too many."""

from collections.abc import Sequence

from megarl.cluster.world import World
from megarl.config.reward import Reward
from megarl.monitor.monitor import Monitor
from megarl.rewards.pool import check_failures
from megarl.rollout.ledger import Problem, Tally


class RewardFailures:
    """Reports a run's failed rewards. It warns once of each kind."""

    def __init__(self, settings: Reward, world: World, monitor: Monitor) -> None:
        self._settings = settings
        self._world = world
        self._monitor = monitor
        self._warned_statuses: set[str] = set()
        self._warned_extras: set[str] = set()

    def check(self, problems: Sequence[Problem], total: int) -> None:
        """Raises on rank 0 if the failures so far are too many for `total` responses."""
        if self._world.rank == 0:
            check_failures([each.score for each in problems if each.score], total, self._settings)

    def record(self, tally: Tally, prefix: str) -> None:
        """Counts the failures of finished groups under `PREFIX/failed/*`, and warns of new ones."""
        failures = [problem.score for problem in tally.problems if problem.score]
        for status in ("error", "timeout", "nan"):
            count = sum(score.status == status for score in failures)
            self._monitor.count(f"{prefix}/failed/{status}", count)
        left_out = tally.samples - int(tally.groups["rewarded"].sum())
        self._monitor.count(f"{prefix}/left_out", left_out)
        self.check(tally.problems, tally.samples)
        for score in failures:
            if score.status not in self._warned_statuses:
                self._warned_statuses.add(score.status)
                fate = "is left out" if score.left_out else f"scored {score.value:g}"
                self._monitor.warn(f"{score.detail}\nIt {fate}; {prefix}/failed/* counts such.")
        for problem in tally.problems:
            self._warn_of_invalid_extras(problem)

    def _warn_of_invalid_extras(self, problem: Problem) -> None:
        for name, value in problem.invalid.items():
            if name not in self._warned_extras:
                self._warned_extras.add(name)
                self._monitor.warn(
                    f"the reward returned {value} for {name} on {problem.where}. "
                    "Such values are no scores, and are left out of the means."
                )
