"""Choosing the reward for a row, and checking what it returns."""

import math
import traceback
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from megarl.config.functions import load_function
from megarl.config.reward import Reward
from megarl.data.files import DEFAULT_SOURCE, Row
from megarl.errors import InputError, RunError, did_you_mean
from megarl.examples import tasks
from megarl.rewards import math as answers

_MATH_SOURCES = {
    DEFAULT_SOURCE: answers.boxed_or_hashes,
    "openai/gsm8k": answers.after_hashes,
    "": answers.boxed,  # DeepScaleR's rows
    "deepscaler": answers.boxed,
    "lighteval/MATH": answers.boxed,
    "DigitalLearningGmbH/MATH-lighteval": answers.boxed,
    "HuggingFaceH4/MATH-500": answers.boxed,
}
_TAKEN = ("reward", "response_length")  # by the validation metrics
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Scorer:
    def __init__(self, settings: Reward) -> None:
        self._settings = settings
        self._function = None
        if settings.function:
            self._function = load_function(settings.function, "reward.function", _ARGUMENTS)

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses rows that no built-in reward can score."""
        known = [*_MATH_SOURCES, *tasks.REWARDS]
        for row in () if self._function else rows:
            if row.data_source not in known:
                raise InputError(
                    f"{row.where}: no built-in reward for data_source {row.data_source!r}."
                    f"{did_you_mean(row.data_source, known)} Set reward.function=file.py:name, "
                    "or use a source from docs/data.md."
                )
            if row.ground_truth is None:
                raise InputError(f'{row.where} has no "answer". Add one, or set reward.function.')

    def __call__(self, row: Row, response: str) -> tuple[float, dict[str, float]]:
        """The score, and the other numbers that the reward returned."""
        try:
            result = self._call(row, response)
        except Exception:
            raise RunError(f"The reward failed on {row.where}:\n{traceback.format_exc()}") from None
        fields = dict(result) if isinstance(result, dict) else {"score": result}
        score = fields.pop("score", None)
        if not (_is_number(score) and math.isfinite(score)):
            raise RunError(
                f"The reward returned {result!r:.200} on {row.where}. "
                'Return a finite number, or a dict with one under "score".'
            )
        names = {name: f"extra_{name}" if name in _TAKEN else str(name) for name in fields}
        return float(score), {names[k]: float(v) for k, v in fields.items() if _is_number(v)}

    def _call(self, row: Row, response: str) -> Any:
        if self._function:
            values = (row.data_source, response, row.ground_truth, dict(row.extra_info))
            return self._function(**dict(zip(_ARGUMENTS, values, strict=True)))
        if row.data_source in tasks.REWARDS:
            return tasks.REWARDS[row.data_source](response, row.ground_truth)
        answer = _MATH_SOURCES[row.data_source](response)
        right = bool(answer) and answers.matches(answer or "", row.ground_truth)
        score = 1.0 if right else self._settings.format_score * bool(answer)
        return {"score": score, "acc": right, "format": bool(answer)}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)
