"""Choosing the reward for a row, and checking what it returns."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from megarl.config.functions import load_function
from megarl.config.reward import ARGUMENTS, Reward
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean
from megarl.examples import tasks
from megarl.rewards import code
from megarl.rewards import math as answers

Status = Literal["ok", "error", "timeout", "nan"]
_TAKEN = ("reward", "response_length", "clip_ratio")  # by the validation metrics


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, float]  # the other numbers that the reward returned
    status: Status = "ok"
    detail: str = ""  # which row failed, and why
    excused: bool = False  # the response caused the failure, so it never stops a run

    @staticmethod
    def failure(status: Status, row: Row, reason: str) -> "Score":
        return Score(0.0, {}, status, f"The reward failed on {row.where}.\n{reason}".rstrip())


def is_math(settings: Reward, row: Row) -> bool:
    return not settings.function and answers.rule_for(row.data_source) is not None


def unscorable(status: Status, row: Row, reason: str) -> Score:
    """A math answer too large to evaluate is wrong. Where wrong is -1, a 0 would reward it."""
    rule = answers.rule_for(row.data_source)
    assert rule is not None
    failure = Score.failure(status, row, reason)
    return replace(failure, value=rule.wrong, extras={"acc": 0.0, "format": 1.0}, excused=True)


def time_limit(settings: Reward, row: Row) -> float:
    if settings.timeout_s != "auto":
        return settings.timeout_s
    return 5.0 if is_math(settings, row) else 600.0


class Scorer:
    """Scores in this process, with no limits. A run scores through a `Pool`."""

    def __init__(self, settings: Reward, before_algebra: Callable[[], None] = lambda: None) -> None:
        self.notes: list[str] = []  # for the user, after `check`
        self._settings, self._before_algebra = settings, before_algebra
        self._probed = False
        self._function = None
        if settings.function:
            keywords = [*ARGUMENTS, *settings.kwargs]
            self._function = load_function(settings.function, "reward.function", keywords)

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses rows that no built-in reward can score, and tries the sandbox if one needs it."""
        for row in () if self._function else rows:
            source = row.data_source
            if not (answers.rule_for(source) or source in tasks.REWARDS or source in code.SOURCES):
                known = [*answers.RULES, *tasks.REWARDS, *code.SOURCES]
                raise InputError(
                    f"{row.where}: no built-in reward for data_source {source!r}."
                    f"{did_you_mean(source, known)} Set reward.function=file.py:name, "
                    "or use a source from docs/rewards.md."
                )
            if row.ground_truth is None:
                raise InputError(f'{row.where} has no "answer". Add one, or set reward.function.')
            if answers.rule_for(source):
                self._check_math(row)
            elif source not in tasks.REWARDS:
                code.check(row)
                if not self._probed:
                    self.notes += code.probe(self._settings.sandbox)
                    self._probed = True

    def _check_math(self, row: Row) -> None:
        try:
            answers.accepted(row.ground_truth)
        except TypeError as error:
            raise InputError(
                f"{row.where}: the answer {error}. Correct it, or set reward.function."
            ) from None

    def score(self, row: Row, response: str) -> Score:
        try:
            result = self._call(row, response)
        except (Exception, SystemExit):
            return Score.failure("error", row, traceback.format_exc())
        first = result[0] if isinstance(result, tuple | list) and result else result
        fields = dict(first) if isinstance(first, Mapping) else {"score": first}
        value = _number(fields.pop("score", None))
        if value is None or not math.isfinite(value):
            advice = 'Return a finite number, or a dict with one under "score".'
            reason = f"It returned {result!r:.200}. {advice}"
            return Score.failure("error" if value is None else "nan", row, reason)
        numbers = {f"extra_{k}" if k in _TAKEN else str(k): _number(v) for k, v in fields.items()}
        return Score(value, {name: x for name, x in numbers.items() if x is not None})

    def _call(self, row: Row, response: str) -> Any:
        if self._function:
            values = (row.data_source, response, row.ground_truth, dict(row.extra_info))
            arguments = dict(zip(ARGUMENTS, values, strict=True))
            return self._function(**arguments, **self._settings.kwargs)
        if row.data_source in tasks.REWARDS:
            return tasks.REWARDS[row.data_source](response, row.ground_truth)
        if rule := answers.rule_for(row.data_source):
            answer, truth = rule.extract(response), row.ground_truth
            right = answer is not None and answers.matches(answer, truth, self._before_algebra)
            wrong = rule.wrong + (0 if answer is None else self._settings.format_score)
            return {"score": 1.0 if right else wrong, "acc": right, "format": answer is not None}
        if row.data_source in code.SOURCES:
            return code.score(row, response, self._settings.sandbox)
        raise LookupError(f"no built-in reward for data_source {row.data_source!r}")


def _number(value: Any) -> float | None:
    """Python's numbers and bools, and numpy's and torch's scalars."""
    if isinstance(value, str | bytes) or getattr(value, "ndim", 0) != 0:
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
