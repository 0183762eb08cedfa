"""What changes over a run: the learning rate and the response limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megarl.config.algorithm import Optimizer
from megarl.config.schema import Stage


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """The rate at `step` of `steps`, counted from 1. A warm-up starts from 0, as verl's does."""
    done = step - 1
    warmup = settings.warmup_steps or int(settings.warmup_ratio * steps)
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
    clipped: list[float] = field(default_factory=list)  # the share of cut responses, by step

    @property
    def now(self) -> Stage:
        return self.stages[self.index]

    def state(self) -> dict[str, Any]:
        return {"stage": self.index, "clipped": list(self.clipped)}

    def restore(self, state: dict[str, Any]) -> None:
        self.index = min(state["stage"], len(self.stages) - 1)
        self.clipped = state["clipped"]

    def begin(self, step: int) -> Sequence[Stage]:
        """Moves to the stage of this step, and returns the stages that begin with it.

        If a stage's `from_step` has come, the stages before it begin too.
        """
        following = self.index + 1
        last = self.index
        for i in range(following, len(self.stages)):
            stage = self.stages[i]
            is_due = stage.from_step and stage.from_step <= step
            if is_due or (i == following and self._clips_too_many(stage)):
                last = i
        if last > self.index:
            self.index = last
            self.clipped = []
        return self.stages[following : last + 1]

    def _clips_too_many(self, stage: Stage) -> bool:
        """Whether the share of cut responses has stayed above `when_clipped`, and is rising."""
        recent = np.array(self.clipped[-stage.patience :])
        if not stage.when_clipped or len(recent) < stage.patience:
            return False
        centred_steps = np.arange(len(recent)) - (len(recent) - 1) / 2
        is_rising = centred_steps @ (recent - recent[0]) > 0  # the sign of the least-squares slope
        all_are_cut = recent.min() == 1  # then the share has nowhere to rise
        return recent.min() > stage.when_clipped and (is_rising or all_are_cut)
