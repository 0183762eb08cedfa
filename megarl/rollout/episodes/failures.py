"""Warns of episodes that failed, and stops a run that has too many."""

from collections.abc import Sequence

from megarl.config.schema import Rollout
from megarl.data.episode import Course
from megarl.errors import RunError
from megarl.monitor.monitor import Monitor
from megarl.rollout.ledger import Problem


class EpisodeFailures:
    """Reports a run's failed episodes. It warns once of each kind."""

    def __init__(self, settings: Rollout, monitor: Monitor) -> None:
        self._settings = settings
        self._monitor = monitor
        self._warned_endings: set[str] = set()

    def check(self, problems: Sequence[Problem], total: int) -> None:
        """Raises if the failures so far are too many for `total` episodes."""
        failed = [(problem.where, problem.course) for problem in problems if problem.course]
        most = self._settings.max_failed_share
        if len(failed) > most * total:
            raise RunError(
                f"{len(failed)} of {total} episodes failed, which is more than "
                f"rollout.max_failed_share={most:g}. The first:\n{self._describe(*failed[0])}"
            )

    def warn(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            course = problem.course
            if course and course.ending not in self._warned_endings:
                self._warned_endings.add(course.ending)
                self._monitor.warn(
                    f"{self._describe(problem.where, course)}\nTraining leaves such an episode "
                    f"out, validation scores it 0, and episodes/ended/{course.ending} counts it."
                )

    def _describe(self, where: str, course: Course) -> str:
        fact = "failed"
        if course.ending == "time":
            fact = f"passed rollout.episode_timeout_s={self._settings.episode_timeout_s:g}"
        return f"An episode of {where} {fact}.\n{course.error}".rstrip()
