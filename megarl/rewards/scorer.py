"""Choosing the reward for a row, and checking what it returns."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from megarl.config.functions import load_function
from megarl.config.reward import ARGUMENTS, Reward
from megarl.data.files import Row
from megarl.errors import InputError, RunError, did_you_mean
from megarl.examples import tasks
from megarl.rewards import math as answers

Status = Literal["ok", "error", "timeout", "nan"]
_TAKEN = ("reward", "response_length")  # by the validation metrics


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, float]  # the other numbers that the reward returned
    status: Status = "ok"
    detail: str = ""  # which row failed, and why
    excused: bool = False  # the response caused the failure, so it never stops a run

    @staticmethod
    def failure(status: Status, row: Row, reason: str) -> "Score":
        return Score(0.0, {}, status, f"The reward failed on {row.where}. {reason}".rstrip())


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
    """Scores in this process, with no limits. A run scores through `RewardPool`."""

    def __init__(self, settings: Reward, before_algebra: Callable[[], None] = lambda: None) -> None:
        self.notes: list[str] = []  # for the user, after `check`
        self._settings, self._before_algebra = settings, before_algebra
        self._function = None
        if settings.function:
            keywords = [*ARGUMENTS, *settings.kwargs]
            self._function = load_function(settings.function, "reward.function", keywords)

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses rows that no built-in reward can score."""
        known = [*answers.RULES, *tasks.REWARDS]
        for row in () if self._function else rows:
            if row.data_source not in known and not is_math(self._settings, row):
                raise InputError(
                    f"{row.where}: no built-in reward for data_source {row.data_source!r}."
                    f"{did_you_mean(row.data_source, known)} Set reward.function=file.py:name, "
                    "or use a source from docs/rewards.md."
                )
            if row.ground_truth is None:
                raise InputError(f'{row.where} has no "answer". Add one, or set reward.function.')

    def __call__(self, row: Row, response: str) -> tuple[float, dict[str, float]]:
        score = self.score(row, response)
        if score.status != "ok":
            raise RunError(score.detail)
        return score.value, score.extras

    def score(self, row: Row, response: str) -> Score:
        try:
            result = self._call(row, response)
        except (Exception, SystemExit):
            return Score.failure("error", row, f"\n{traceback.format_exc()}")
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
            answer = rule.extract(response)
            right = bool(answer) and answers.matches(
                answer or "", row.ground_truth, self._before_algebra
            )
            partial = self._settings.format_score if answer else 0
            score = 1.0 if right else rule.wrong + partial
            return {"score": score, "acc": right, "format": bool(answer)}
        raise LookupError(f"no built-in reward for data_source {row.data_source!r}")


def _number(value: Any) -> float | None:
    """Python's numbers and bools, and numpy's and torch's scalars."""
    if isinstance(value, str | bytes) or getattr(value, "ndim", 0):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
