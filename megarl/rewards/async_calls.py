"""Many async reward calls at once, inside one scoring process."""

import asyncio
from typing import NamedTuple

from megarl.rewards.response import Task
from megarl.rewards.score import Score
from megarl.rewards.scorer import Scorer
from megarl.rewards.waiting import Stopwatch

_TURN_SECONDS = 0.05  # that the event loop runs for one exchange, unless a call ends sooner
# A longer turn means that some call has blocked the loop, and the others aren't charged for it.
_LONGEST_TURN_SECONDS = 0.2


class _Running(NamedTuple):
    task: Task
    future: asyncio.Task[list[Score]]
    deadline: float  # on the stopwatch


class AsyncCalls:
    """The calls in flight. They advance during `exchange`, which the pool calls without a pause."""

    def __init__(self, scorer: Scorer, time_limit: float) -> None:
        self._scorer = scorer
        self._time_limit = time_limit
        self._stopwatch = Stopwatch(_LONGEST_TURN_SECONDS)
        self._running: dict[int, _Running] = {}

    def exchange(self, tasks: dict[int, Task]) -> dict[int, list[Score]]:
        """Starts these tasks, and returns the scores of any that have ended, by number."""
        return self._scorer.loop.run_until_complete(self._exchange(tasks))

    async def _exchange(self, tasks: dict[int, Task]) -> dict[int, list[Score]]:
        deadline = self._stopwatch.read() + self._time_limit
        for number, task in tasks.items():
            future = asyncio.create_task(self._scorer.run_async(task))
            self._running[number] = _Running(task, future, deadline)
        futures = [call.future for call in self._running.values()]
        if futures:
            await asyncio.wait(futures, timeout=_TURN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        else:  # all are waiting for another try
            await asyncio.sleep(_TURN_SECONDS)
        return await self._take_ended()

    async def _take_ended(self) -> dict[int, list[Score]]:
        now = self._stopwatch.read()
        scores = {}
        overdue = []
        for number, call in self._running.items():
            if call.future.done():
                scores[number] = call.future.result()
            elif now > call.deadline:
                reason = f"It took more than {self._time_limit:g} s (reward.timeout_s)."
                scores[number] = call.task.failures("timeout", reason)
                call.future.cancel()
                overdue.append(call.future)
        for number in scores:
            del self._running[number]
        if overdue:  # so that they close their connections
            await asyncio.wait(overdue, timeout=_TURN_SECONDS)
        return scores
