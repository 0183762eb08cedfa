"""From responses to scores: which calls each response needs, and putting their results together."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megarl.config.reward import Reward
from megarl.config.reward_model import REWARD_MODEL
from megarl.config.reward_terms import Part
from megarl.data.sample import Key
from megarl.rewards.pool import Pool
from megarl.rewards.response import Response, Task
from megarl.rewards.score import Score
from megarl.rewards.scorer import Scorer
from megarl.rewards.weighted import combine

Model = Callable[[Sequence[Response]], list[Score]]  # a reward model, in this process


class _Pending(NamedTuple):
    """A response that waits for some of its functions."""

    parts: list[Part]
    scores: dict[Part, Score]


class Grader:
    """Scores responses through a pool. Only one thread may call it.

    With `needs_groups`, one grader must get every member of a group, by `submit` or `withdraw`.
    """

    def __init__(
        self, settings: Reward, scorer: Scorer, pool: Pool, model: Model | None = None
    ) -> None:
        """`scorer` tells the functions' forms. It calls none of them."""
        self._model = model
        self._for_model: dict[int, Response] = {}  # by the numbers of their tasks
        self.pool = pool
        self._settings = settings
        self._async_references = scorer.async_references
        self._group_references = scorer.group_references
        self.needs_groups = bool(scorer.group_references)
        self._skips = scorer.skips
        self._skipped: dict[Key, Score] = {}
        self._pending: dict[Key, _Pending] = {}
        # The members so far of each incomplete group. One that is withdrawn is None.
        self._groups: dict[int, dict[Key, Response | None]] = defaultdict(dict)
        self._numbers = itertools.count()
        self._tasks: dict[int, tuple[Part, list[Key]]] = {}  # in the pool, by number

    def submit(self, key: Key, response: Response, group_size: int) -> None:
        """Starts to score a response, and never waits."""
        if key in self._pending:
            raise ValueError(f"{key} came twice")
        if self._skips(response.row):
            self._skipped[key] = Score(0.0, {}, left_out=True)
            self.withdraw(key, group_size)
            return
        parts = self._settings.parts_for(response.row.data_source)
        self._pending[key] = _Pending(parts, {})
        for part in parts:
            if part.reference not in self._group_references:
                self._start(part, {key: response})
        self._join_group(key, response, group_size)

    def withdraw(self, key: Key, group_size: int) -> None:
        """Tells it of a member that needs no reward, so that its group doesn't wait for it."""
        self._join_group(key, None, group_size)

    def ready(self, seconds: float = 0) -> dict[Key, Score]:
        """Hands over the scores so far. It waits up to so long for some call to end."""
        finished = self._skipped
        self._skipped = {}
        results = self._run_model()
        results |= self.pool.ready(0 if results or finished else seconds)
        for number, scores in results.items():
            part, keys = self._tasks.pop(number)
            for key, score in zip(keys, scores, strict=True):
                pending = self._pending[key]
                pending.scores[part] = score
                if len(pending.scores) == len(pending.parts):
                    del self._pending[key]
                    ordered = [pending.scores[each] for each in pending.parts]
                    finished[key] = combine(pending.parts, ordered, self._settings)
        return finished

    def close(self) -> None:
        self.pool.close()

    def _run_model(self) -> dict[int, list[Score]]:
        """Scores all that wait for the reward model, together."""
        waiting = self._for_model
        if not waiting:
            return {}
        assert self._model is not None
        self._for_model = {}
        scores = self._model(list(waiting.values()))
        return {number: [score] for number, score in zip(waiting, scores, strict=True)}

    def _join_group(self, key: Key, response: Response | None, group_size: int) -> None:
        """Once the group is whole, starts the functions that take lists, in the members' order."""
        if not self.needs_groups:
            return
        self._groups[key.group][key] = response
        if len(self._groups[key.group]) < group_size:
            return
        members = self._groups.pop(key.group)
        responses = {key: each for key, each in sorted(members.items()) if each}
        if not responses:
            return
        source = next(iter(responses.values())).row.data_source
        for part in self._settings.parts_for(source):
            if part.reference in self._group_references:
                self._start(part, responses)

    def _start(self, part: Part, responses: dict[Key, Response]) -> None:
        number = next(self._numbers)
        self._tasks[number] = (part, list(responses))
        if part.reference == REWARD_MODEL:
            (self._for_model[number],) = responses.values()
            return
        is_async = part.reference in self._async_references
        self.pool.submit(number, Task(part.reference, list(responses.values()), is_async))
