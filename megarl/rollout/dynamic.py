"""DAPO's dynamic sampling: which groups can teach something."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megarl.config.algorithm import DynamicSampling
from megarl.data.sample import Summary
from megarl.errors import RunError
from megarl.monitor.metrics import Metrics


def informative_groups(batch: Sequence[Summary], metric: str) -> list[int]:
    """Those in which `metric` differs, and those of one sample."""
    values = defaultdict(list)
    for s in batch:
        found = {"score": s.reward, **s.extras, "reward": s.reward}
        if metric not in found and not s.failed:
            raise RunError(
                f"algorithm.dynamic_sampling.metric is {metric}, which the reward doesn't return. "
                f"Use one of {', '.join(found)}."
            )
        value = found.get(metric, 0.0)
        values[s.key.group].append(value if math.isfinite(value) else 0.0)  # as a failure does
    return [group for group, found in values.items() if len(found) == 1 or len(set(found)) > 1]


class Filter:
    """What one step has seen on its way to enough such groups."""

    def __init__(self, settings: DynamicSampling, wanted: int) -> None:
        self._settings, self._wanted = settings, wanted
        self.round = settings.prompts_per_round or wanted
        self._seen: list[Summary] = []
        self._groups = self._kept = 0

    def __call__(self, batch: Sequence[Summary]) -> list[int]:
        found = informative_groups(batch, str(self._settings.metric))
        self._seen += batch
        self._groups += len({s.key.group for s in batch})
        self._kept += len(found)
        return found

    def check(self) -> None:
        """For a step that needs still more."""
        most = self._settings.max_rounds
        if most and self._groups >= most * self.round and self._kept < self._wanted:
            raise RunError(
                f"After {most} rounds only {self._kept} of {self._wanted} groups differ in "
                f"{self._settings.metric}: the prompts are too easy or too hard (mean reward "
                f"{np.mean([s.reward for s in self._seen]):.3g}). Change them, or raise "
                "algorithm.dynamic_sampling.max_rounds."
            )

    def end_step(self) -> Metrics:
        """The step's figures. The next step starts from nothing."""
        seen, groups, kept = self._seen, self._groups, self._kept
        self._seen, self._groups, self._kept = [], 0, 0
        if not seen:
            return {}
        return {
            "train/num_gen_batches": -(-groups // self.round),
            "train/informative_ratio": kept / groups,
            "train/unfiltered_clip_ratio": np.mean([s.finish == "length" for s in seen]).item(),
            "train/unfiltered_score": np.mean([s.reward for s in seen]).item(),
        }
