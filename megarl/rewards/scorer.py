"""Choosing the reward for a row, and checking what it returns."""

import math
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from megarl.config.functions import is_users, load_function
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean
from megarl.rewards import builtin, code
from megarl.rewards.user import UserReward

Status = Literal["ok", "error", "timeout", "nan"]
_TAKEN = ("reward", "response_length", "clip_ratio")  # by the validation metrics


@dataclass(frozen=True)
class Score:
    """What a reward made of one response."""

    value: float
    extras: dict[str, float]  # the other numbers that the reward returned, all finite
    status: Status = "ok"
    detail: str = ""  # which row failed, and why
    excused: bool = False  # the response caused the failure, so it never stops a run
    invalid: tuple[str, ...] = ()  # the extras that were NaN or infinite

    @staticmethod
    def failure(status: Status, row: Row, reason: str) -> "Score":
        return Score(0.0, {}, status, f"The reward failed on {row.where}.\n{reason}".rstrip())


def over_limit(settings: Reward, status: Status, row: Row, reason: str) -> Score:
    """The score of a response whose scoring process passed a limit, or died.

    A math answer too large to evaluate is wrong. Where wrong is -1, a 0 would reward it.
    """
    failure = Score.failure(status, row, reason)
    rule = builtin.math_rule(settings, row.data_source)
    if rule is None:
        return failure
    return replace(failure, value=rule.wrong, extras={"acc": 0.0, "format": 1.0}, excused=True)


def time_limit(settings: Reward, row: Row) -> float:
    if settings.timeout_s != "auto":
        return settings.timeout_s
    return 5.0 if builtin.math_rule(settings, row.data_source) else 600.0


class Scorer:
    """Scores in this process, with no limits. A run scores through a `Pool`."""

    def __init__(self, settings: Reward, before_algebra: Callable[[], None] = lambda: None) -> None:
        self._settings = settings
        self._before_algebra = before_algebra
        self._functions = _load_functions(settings)
        self._checked_sources: set[str] = set()
        self._sandbox_notes: list[str] | None = None  # None until the sandbox is tried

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

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses rows that their built-in reward can't score, and tries the sandbox if needed."""
        for row in rows:
            self._checked_sources.add(row.data_source)
            source = builtin.scored_as(self._settings, row.data_source)
            if source is None:
                continue
            builtin.check_row(row, source)
            if source in code.SOURCES and self._sandbox_notes is None:
                self._sandbox_notes = code.probe(self._settings.sandbox)

    def score(self, row: Row, response: str) -> Score:
        pid = os.getpid()
        try:
            return _read_result(self._call(row, response), row)
        except (Exception, SystemExit):
            if os.getpid() != pid:  # the reward forked, and this is how its child ends
                raise
            return Score.failure("error", row, traceback.format_exc())

    def _call(self, row: Row, response: str) -> Any:
        source = builtin.scored_as(self._settings, row.data_source)
        if source is not None:
            return builtin.score(row, response, source, self._settings, self._before_algebra)
        reference = self._settings.reference_for(row.data_source)
        assert reference is not None
        return self._functions[reference](row, response)


def _load_functions(settings: Reward) -> dict[str, UserReward]:
    """The users' functions, by reference. Refuses a setting that names no reward."""
    functions = {}
    for key, reference in settings.choices.items():
        builtin.check_name(reference, key)
        if is_users(reference):
            function = load_function(reference, key)
            functions[reference] = UserReward(function, f"{key}: {reference}", settings.kwargs)
    taken = {keyword for function in functions.values() for keyword in function.keywords}
    for name in settings.kwargs:
        if name not in taken:
            raise InputError(
                f"reward.kwargs has {name}, which is no parameter of {' or '.join(functions)}. "
                "Correct its name, or remove it."
            )
    return functions


def _read_result(result: Any, row: Row) -> Score:
    first = result[0] if isinstance(result, tuple | list) and result else result
    fields = dict(first) if isinstance(first, Mapping) else {"score": first}
    value = _number(fields.pop("score", None))
    if value is None or not math.isfinite(value):
        advice = 'Return a finite number, or a dict with one under "score".'
        reason = f"It returned {result!r:.200}. {advice}"
        return Score.failure("error" if value is None else "nan", row, reason)
    extras = {}
    invalid = []
    for key, field in fields.items():
        name = f"extra_{key}" if key in _TAKEN else str(key)
        number = _number(field)
        if number is None:
            continue
        if math.isfinite(number):
            extras[name] = number
        else:
            invalid.append(name)
    return Score(value, extras, invalid=tuple(invalid))


def _number(value: Any) -> float | None:
    """Python's numbers and bools, and an array or a tensor of one element."""
    try:
        if getattr(value, "ndim", 0):
            if math.prod(value.shape) != 1:
                return None
            value = value.item()
        return None if isinstance(value, str | bytes) else float(value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
