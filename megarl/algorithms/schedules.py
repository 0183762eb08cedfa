"""What changes over a run: the learning rate and the response limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megarl.config.algorithm import Optimizer
from megarl.config.schema import Stage


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """At `step`, counted from 1, of `steps`. A warm-up starts from 0, as verl's does."""
    done, warmup = step - 1, settings.warmup_steps or int(settings.warmup_ratio * steps)
    if done < warmup:
        return settings.lr * done / warmup
    progress = (done - warmup) / max(steps - warmup, 1)
    shapes = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = settings.min_lr_ratio
    return settings.lr * (floor + (1 - floor) * shapes.get(settings.schedule, 1))


@dataclass
class Stages:
    """Which length stage the run is in."""

    stages: Sequence[Stage]
    index: int = 0
    clipped: list[float] = field(default_factory=list)  # at each step of this stage

    @property
    def now(self) -> Stage:
        return self.stages[self.index]

    def state(self) -> dict[str, Any]:
        return {"stage": self.index, "clipped": list(self.clipped)}

    def restore(self, state: dict[str, Any]) -> None:
        self.index = min(state["stage"], len(self.stages) - 1)
        self.clipped = state["clipped"]

    def begin(self, step: int) -> Sequence[Stage]:
        """The stages that begin at this step. One whose step has come takes any before it along."""
        first = self.index + 1
        due = [i for i, s in enumerate(self.stages) if (s.from_step or math.inf) <= step]
        if first < len(self.stages) and self._crowded(self.stages[first]):
            due.append(first)
        if (last := max(due, default=0)) >= first:
            self.index, self.clipped = last, []
        return self.stages[first : last + 1]

    def _crowded(self, stage: Stage) -> bool:
        recent = np.array(self.clipped[-stage.patience :])
        if not stage.when_clipped or len(recent) < stage.patience:
            return False
        slope = (np.arange(len(recent)) - (len(recent) - 1) / 2) @ (recent - recent[0])
        # Once every response is cut, the share has nowhere to rise.
        return recent.min() > stage.when_clipped and (slope > 0 or recent.min() == 1)
