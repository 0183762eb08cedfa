"""Scoring through a real pool, as a run does."""

import time
from contextlib import closing

from megarl.data.sample import Key
from megarl.rewards.grader import Grader
from megarl.rewards.pool import RewardPool
from megarl.rewards.response import Response, Task
from megarl.rewards.scorer import Scorer


def collect(scoring, count):
    """The next `count` results of a pool or a grader, by key."""
    results = {}
    deadline = time.monotonic() + 600
    while len(results) < count:
        assert time.monotonic() < deadline
        results |= scoring.ready(1)
    return results


def graded(settings, responses, group_size=1):
    """The responses' scores. Each run of `group_size` is a group."""
    keys = [Key(*divmod(index, group_size)) for index in range(len(responses))]
    with closing(Grader(settings, Scorer(settings), RewardPool(settings))) as grader:
        for key, response in zip(keys, responses, strict=True):
            grader.submit(key, response, group_size)
        scores = collect(grader, len(keys))
    return [scores[key] for key in keys]


class TextPool(RewardPool):
    """A pool for single responses, whose function this process never imports."""

    def __init__(self, settings, is_async=False):
        super().__init__(settings)
        self._function = settings.function
        self._is_async = is_async
        self._uncollected = 0

    def submit(self, key, row, text):
        super().submit(key, Task(self._function, [Response(row, text)], self._is_async))
        self._uncollected += 1

    def collect(self):
        results = collect(self, self._uncollected)
        self._uncollected = 0
        return {key: score for key, [score] in results.items()}
