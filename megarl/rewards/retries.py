"""Trying a failed reward again, after a pause that doubles."""

import random
import time
from collections.abc import Hashable
from dataclasses import replace

from megarl.rewards.response import Task
from megarl.rewards.score import Score

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_jitter = random.Random()  # not the global one, which a run seeds for users' functions


class Call:
    """A task in the pool, through all its tries."""

    def __init__(self, key: Hashable, task: Task, retries: int) -> None:
        self.key = key
        self.task = task
        self.scores: list[Score] = []  # once it is done
        self._allowed = retries
        self._retries = 0
        self._pause = _FIRST_PAUSE_SECONDS
        self._next_try = 0.0

    @property
    def is_done(self) -> bool:
        return bool(self.scores)

    @property
    def seconds_to_wait(self) -> float:
        """Until its next try."""
        return max(self._next_try - time.monotonic(), 0.0)

    def record(self, scores: list[Score]) -> None:
        """Takes the scores of a try, and either ends the call or sets the time of the next."""
        asked = [s.retry_after for s in scores if s.is_broken and s.retry_after is not None]
        if asked and self._retries < self._allowed:
            self._retries += 1
            spread = self._pause * _jitter.uniform(1, 1.5)  # or all would return at one moment
            self._next_try = time.monotonic() + min(max(spread, *asked), _LONGEST_PAUSE_SECONDS)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        elif self._allowed:
            counted = {"retries": float(self._retries)}
            self.scores = [replace(score, extras=score.extras | counted) for score in scores]
        else:
            self.scores = scores
