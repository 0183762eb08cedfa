"""What a reward made of a response, read from whatever its function returned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megarl.data.row import Row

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
    left_out: bool = False  # it has no score, and counts in no baseline, loss or mean
    retry_after: float | None = 0.0  # the least seconds before another try. None: none can help

    @staticmethod
    def failure(status: Status, row: Row, reason: str) -> "Score":
        return Score(0.0, {}, status, f"The reward failed on {row.where}.\n{reason}".rstrip())

    @property
    def is_broken(self) -> bool:
        """Whether the reward failed through no fault of the response."""
        return self.status != "ok" and not self.excused


class CallError(Exception):
    """A failure that its message explains in full. `retry_after` is as in a `Score`."""

    def __init__(self, message: str, retry_after: float | None = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def read_list(results: Any, rows: Sequence[Row], may_abstain: bool) -> list[Score]:
    """The scores in what a function returned for a group."""
    is_list = isinstance(results, list | tuple) or getattr(results, "ndim", 0) > 0
    if not is_list or len(results) != len(rows):
        reason = f"It returned {results!r:.200}. Return a list of {len(rows)}, one for each."
        return [Score.failure("error", row, reason) for row in rows]
    scores = []
    for result, row in zip(results, rows, strict=True):
        if result is None and may_abstain:
            scores.append(Score(0.0, {}, left_out=True))
        else:
            scores.append(read_result(result, row))
    return scores


def read_result(result: Any, row: Row) -> Score:
    """The score in what a function returned for one response."""
    first = result[0] if isinstance(result, tuple | list) and result else result
    fields = dict(first) if isinstance(first, Mapping) else {"score": first}
    value = as_number(fields.pop("score", None))
    if value is None or not math.isfinite(value):
        advice = 'Return a finite number, or a dict with one under "score".'
        reason = f"It returned {result!r:.200}. {advice}"
        return Score.failure("error" if value is None else "nan", row, reason)
    extras = {}
    invalid = []
    for key, field in fields.items():
        name = f"extra_{key}" if key in _TAKEN else str(key)
        number = as_number(field)
        if number is None:
            continue
        if math.isfinite(number):
            extras[name] = number
        else:
            invalid.append(name)
    return Score(value, extras, invalid=tuple(invalid))


def as_number(value: Any) -> float | None:
    """Python's numbers and bools, and an array or a tensor of one element."""
    try:
        if getattr(value, "ndim", 0):
            if math.prod(value.shape) != 1:
                return None
            value = value.item()
        return None if isinstance(value, str | bytes) else float(value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
