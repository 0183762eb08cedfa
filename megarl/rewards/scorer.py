"""Loading the reward functions, checking rows against them, and calling them."""

import asyncio
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megarl.config.functions import is_users, load_callable
from megarl.config.judge import JUDGE
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean
from megarl.rewards import builtin, code
from megarl.rewards.response import Response, Task
from megarl.rewards.score import CallError, Score, Status, read_list, read_result
from megarl.rewards.user import UserReward, user_reward
from megarl.rewards.weighted import combine

if TYPE_CHECKING:
    from megarl.rewards.judge import JudgeReward

_MATH_SECONDS = 5.0
_OTHER_SECONDS = 600.0
_NO_REWARD = (
    'Its episode earned no reward of its own, and it has no "answer" for a built-in one. Return a '
    "reward from the agent or the environment, or set reward.function."
)


def over_limit(task: Task, status: Status, reason: str) -> list[Score]:
    """The scores of a task whose scoring process passed a limit, or died.

    A math answer too large to evaluate is wrong. Where wrong is -1, a 0 would reward it.
    """
    failures = task.failures(status, reason)
    rule = builtin.math_rule(task.reference, task.row.data_source)
    if rule is None:
        return failures
    extras = {"acc": 0.0, "format": 1.0}
    return [replace(each, value=rule.wrong, extras=extras, excused=True) for each in failures]


def time_limit(settings: Reward, task: Task | None = None) -> float:
    """The seconds that a task may take. With no task, those of any function but the math rules."""
    if settings.timeout_s != "auto":
        return settings.timeout_s
    if task and builtin.math_rule(task.reference, task.row.data_source):
        return _MATH_SECONDS
    return _OTHER_SECONDS


class Scorer:
    """Scores in this process, with no limits. A run scores through a `Grader`."""

    def __init__(
        self,
        settings: Reward,
        before_algebra: Callable[[], None] = lambda: None,
        is_optional: bool = False,
    ) -> None:
        """With `is_optional`, a row that has no reward goes unscored, and isn't refused."""
        self._settings = settings
        self._is_optional = is_optional
        self._before_algebra = before_algebra
        self._functions = _load_functions(settings)
        self.async_references = {name for name, f in self._functions.items() if f.is_async}
        self.group_references = {name for name, f in self._functions.items() if f.takes_groups}
        self._checked_sources: set[str] = set()
        self._columns: set[str] = set()  # of the checked rows
        self._sandbox_notes: list[str] | None = None  # None until the sandbox is tried

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, because a function may keep a client or a semaphore between them."""
        loop = asyncio.new_event_loop()
        # For `asyncio.to_thread`, whose own pool would allow 32 calls in flight at most.
        loop.set_default_executor(ThreadPoolExecutor(sys.maxsize))
        asyncio.set_event_loop(loop)
        return loop

    @property
    def notes(self) -> list[str]:
        """What the user should hear, once all rows are checked."""
        notes = list(self._sandbox_notes or ())
        for source in self._settings.sources:
            if self._checked_sources and source not in self._checked_sources:
                notes.append(
                    f"reward.sources names {source!r}, and none of these rows has that "
                    f"data_source.{did_you_mean(source, self._checked_sources)}"
                )
        return notes

    def skips(self, row: Row) -> bool:
        return self._is_optional and not builtin.has_reward(self._settings, row)

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses rows that their rewards can't score, and tries the sandbox if needed."""
        rules: dict[str, list[str]] = {}
        for row in rows:
            if self.skips(row):
                continue
            source = row.data_source
            if source not in rules:
                self._checked_sources.add(source)
                rules[source] = builtin.rules_for(self._settings, source)
            self._columns.update(map(str, row.columns))
            for rule in rules[source]:
                builtin.check_row(row, rule)
                if rule in code.SOURCES and self._sandbox_notes is None:
                    self._sandbox_notes = code.probe(self._settings.sandbox)
        for source in rules:
            for part in self._settings.parts_for(source):
                function = self._functions.get(part.reference)
                if isinstance(function, UserReward):
                    function.check_columns(sorted(self._columns))

    def score(self, row: Row, text: str) -> Score:
        """A lone response's score, from all the functions of its row."""
        parts = self._settings.parts_for(row.data_source)
        scores = [self.run(Task(part.reference, [Response(row, text)]))[0] for part in parts]
        return combine(parts, scores, self._settings)

    def run(self, task: Task) -> list[Score]:
        """Makes one call, and waits for it if it is async."""
        pid = os.getpid()
        try:
            result = self._call(task)
            if inspect.isawaitable(result):
                result = self.loop.run_until_complete(result)
            return self._read(result, task)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if os.getpid() != pid:  # the reward forked, and this is how its child ends
                raise
            return _failures(task, error)

    async def run_async(self, task: Task) -> list[Score]:
        try:
            return self._read(await self._call(task), task)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _failures(task, error)

    def _call(self, task: Task) -> Any:
        source = builtin.scored_as(task.reference, task.row.data_source)
        if source is None:
            responses = [self._with_extra_info(response) for response in task.responses]
            return self._functions[task.reference](responses)
        if task.row.ground_truth is None:  # start-up lets it pass if episodes may bring rewards
            raise CallError(_NO_REWARD, retry_after=None)
        (response,) = task.responses
        return builtin.score(task.row, response.text, source, self._settings, self._before_algebra)

    def _with_extra_info(self, response: Response) -> Response:
        row = replace(response.row, extra_info=response.row.extra_info | self._settings.extra_info)
        return replace(response, row=row)

    def _read(self, result: Any, task: Task) -> list[Score]:
        if task.reference not in self.group_references:
            return [read_result(result, task.row)]
        rows = [response.row for response in task.responses]
        return read_list(result, rows, self._functions[task.reference].may_abstain)


def _failures(task: Task, error: BaseException) -> list[Score]:
    if isinstance(error, CallError):
        failures = task.failures("error", str(error))
        return [replace(each, retry_after=error.retry_after) for each in failures]
    return task.failures("error", "".join(traceback.format_exception(error)))


def _load_functions(settings: Reward) -> "dict[str | None, UserReward | JudgeReward]":
    """The users' functions and the judge, by reference. Refuses a setting that names no reward."""
    users: dict[str, UserReward] = {}
    for key, reference in settings.choices:
        builtin.check_name(reference, key)
        if is_users(reference) and reference not in users:
            function = load_callable(reference, key)
            users[reference] = user_reward(function, f"{key}: {reference}", settings.kwargs)
    for name in settings.kwargs:
        if not any(function.takes(name) for function in users.values()):
            raise InputError(
                f"reward.kwargs has {name}, which is no parameter of {' or '.join(users)}. "
                "Correct its name, or remove it."
            )
    functions: dict[str | None, UserReward | JudgeReward] = dict(users.items())
    if settings.judge.url:
        from megarl.rewards import judge  # its HTTP client would slow every other worker's start

        functions[JUDGE] = judge.JudgeReward(settings.judge)
    return functions
