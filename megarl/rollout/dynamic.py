"""DAPO's dynamic sampling: a step trains only on groups whose responses score differently."""

import math
from typing import NamedTuple

import numpy as np

from megarl.config.algorithm import DynamicSampling
from megarl.data.sample import Sample
from megarl.data.summaries import Mask, Rows
from megarl.errors import RunError
from megarl.monitor.metrics import Metrics


def metric_value(sample: Sample, metric: str) -> float:
    """A sample's value of `metric`. One that a failure left out, or that isn't finite, is 0."""
    available = {"score": sample.reward, **sample.extras, "reward": sample.reward}
    if metric not in available and not sample.failed:
        raise RunError(
            f"algorithm.dynamic_sampling.metric is {metric}, which the reward doesn't return. "
            f"Use one of {', '.join(available)}."
        )
    value = available.get(metric, 0.0)
    return value if math.isfinite(value) else 0.0


class Unfiltered(NamedTuple):
    """All that a step generated, with the groups that it dropped."""

    rounds: int
    informative_share: float  # of groups
    cut_share: float  # of responses, at the length limit
    mean_reward: float

    @property
    def metrics(self) -> Metrics:
        return {
            "train/num_gen_batches": self.rounds,
            "train/informative_ratio": self.informative_share,
            "train/unfiltered_clip_ratio": self.cut_share,
            "train/unfiltered_score": self.mean_reward,
        }


class GroupFilter:
    """Selects informative groups, and counts what one step has looked through to find enough."""

    def __init__(self, settings: DynamicSampling, groups_per_step: int) -> None:
        self._settings = settings
        self._groups_per_step = groups_per_step
        self.prompts_per_round = settings.prompts_per_round or groups_per_step
        self._reset()

    def select(self, groups: Rows) -> Mask:
        """For each of the ledger's groups, whether its metric varies, or it has one sample."""
        is_single = (groups["size"] == 1) & (groups["rewarded"] == 1)
        is_informative: Mask = is_single | (groups["lowest"] < groups["highest"])
        self._seen.append(groups)
        self._groups_seen += len(groups)
        self._groups_kept += int(is_informative.sum())
        return is_informative

    def check_round_limit(self) -> None:
        """Stops the run if the step has had all its rounds, and still lacks groups."""
        max_rounds = self._settings.max_rounds
        if not max_rounds or self._groups_kept >= self._groups_per_step:
            return
        if self._groups_seen >= max_rounds * self.prompts_per_round:
            mean_reward = _mean_reward(np.concatenate(self._seen))
            raise RunError(
                f"After {max_rounds} rounds only {self._groups_kept} of {self._groups_per_step} "
                f"groups differ in {self._settings.metric}: the prompts are too easy or too hard "
                f"(mean reward {mean_reward:.3g}). Change them, or raise "
                "algorithm.dynamic_sampling.max_rounds."
            )

    def end_step(self) -> Unfiltered | None:
        """Returns what the step has seen, and resets the counts for the next."""
        if not self._groups_seen:
            return None
        seen = np.concatenate(self._seen)
        unfiltered = Unfiltered(
            rounds=math.ceil(self._groups_seen / self.prompts_per_round),
            informative_share=self._groups_kept / self._groups_seen,
            cut_share=float(seen["cut"].sum() / seen["size"].sum()),
            mean_reward=_mean_reward(seen),
        )
        self._reset()
        return unfiltered

    def _reset(self) -> None:
        self._seen: list[Rows] = []
        self._groups_seen = 0
        self._groups_kept = 0


def _mean_reward(groups: Rows) -> float:
    rewarded = groups["rewarded"].sum()
    return float(groups["reward"].sum() / rewarded) if rewarded else math.nan
