"""The validation score by which a run's best checkpoint is chosen."""

import math
import re
from collections.abc import Callable, Mapping
from statistics import fmean

from megarl.config.teacher import HELD_OUT_KL
from megarl.errors import InputError, did_you_mean
from megarl.monitor.metrics import HELD_OUT_LOSS

_CORE = re.compile(r"val-core/.*/mean@[0-9]+")
_LOSSES = (HELD_OUT_LOSS, HELD_OUT_KL)  # lower is better


class BestScore:
    """The highest score so far. A loss scores its negative. `metric` is `run.best_metric`."""

    def __init__(self, metric: str | None, warn: Callable[[str], None]) -> None:
        self._metric = metric
        self._warn = warn
        self.value: float | None = None

    def score(self, step: int, validation: Mapping[str, float]) -> float | None:
        """A validation's score, if it has one. That before training belongs to no checkpoint."""
        if self._metric and self._metric not in validation:
            fact = (
                f"run.best_metric is {self._metric}, and validation gives {', '.join(validation)}."
            )
            if step == 0:
                raise InputError(fact + did_you_mean(self._metric, validation))
            self._warn(fact)  # too late to stop for it
            return None
        tags = [self._metric] if self._metric else list(filter(_CORE.fullmatch, validation))
        if not tags:
            tags = [tag for tag in _LOSSES if tag in validation][:1]
        if step == 0 or not tags:
            return None
        for tag in tags:
            if not math.isfinite(validation[tag]):
                self._warn(
                    f"{tag} is {validation[tag]}, so step {step} can't be the best checkpoint"
                )
                return None
        if tags[0] in _LOSSES:
            return -validation[tags[0]]
        return fmean(validation[tag] for tag in tags)

    def improves(self, score: float | None) -> bool:
        """Records the score, and says whether it is the highest so far."""
        if score is None or not math.isfinite(score):
            return False
        if self.value is not None and score <= self.value:
            return False
        self.value = score
        return True
