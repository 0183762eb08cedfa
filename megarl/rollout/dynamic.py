"""DAPO's dynamic sampling: a step trains only on groups whose responses score differently."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megarl.config.algorithm import DynamicSampling
from megarl.data.sample import Summary
from megarl.errors import RunError
from megarl.monitor.metrics import Metrics


def informative_groups(batch: Sequence[Summary], metric: str) -> list[int]:
    """The groups in which `metric` differs between samples, and the groups of one sample."""
    values_by_group = defaultdict(list)
    for sample in batch:
        if not sample.left_out:
            values_by_group[sample.key.group].append(_metric_value(sample, metric))
    sizes = Counter(sample.key.group for sample in batch)
    return [
        group
        for group, values in values_by_group.items()
        if sizes[group] == 1 or len(set(values)) > 1
    ]


def _metric_value(sample: Summary, metric: str) -> float:
    """A sample's value of `metric`. One that a failure left out, or that isn't finite, is 0."""
    available = {"score": sample.reward, **sample.extras, "reward": sample.reward}
    if metric not in available and not sample.failed:
        raise RunError(
            f"algorithm.dynamic_sampling.metric is {metric}, which the reward doesn't return. "
            f"Use one of {', '.join(available)}."
        )
    value = available.get(metric, 0.0)
    return value if math.isfinite(value) else 0.0


def _mean_reward(batch: Sequence[Summary]) -> float:
    rewards = [sample.reward for sample in batch if not sample.left_out]
    return np.mean(rewards).item() if rewards else math.nan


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
        self._samples_seen: list[Summary] = []
        self._groups_seen = 0
        self._groups_kept = 0

    def select(self, batch: Sequence[Summary]) -> list[int]:
        """Returns the batch's informative groups."""
        groups = informative_groups(batch, str(self._settings.metric))
        self._samples_seen += batch
        self._groups_seen += len({sample.key.group for sample in batch})
        self._groups_kept += len(groups)
        return groups

    def check_round_limit(self) -> None:
        """Stops the run if the step has had all its rounds, and still lacks groups."""
        max_rounds = self._settings.max_rounds
        if not max_rounds or self._groups_kept >= self._groups_per_step:
            return
        if self._groups_seen >= max_rounds * self.prompts_per_round:
            mean_reward = _mean_reward(self._samples_seen)
            raise RunError(
                f"After {max_rounds} rounds only {self._groups_kept} of {self._groups_per_step} "
                f"groups differ in {self._settings.metric}: the prompts are too easy or too hard "
                f"(mean reward {mean_reward:.3g}). Change them, or raise "
                "algorithm.dynamic_sampling.max_rounds."
            )

    def end_step(self) -> Unfiltered | None:
        """Returns what the step has seen, and resets the counts for the next."""
        if not self._samples_seen:
            return None
        clipped = [sample.finish == "length" for sample in self._samples_seen]
        unfiltered = Unfiltered(
            rounds=math.ceil(self._groups_seen / self.prompts_per_round),
            informative_share=self._groups_kept / self._groups_seen,
            cut_share=np.mean(clipped).item(),
            mean_reward=_mean_reward(self._samples_seen),
        )
        self._samples_seen = []
        self._groups_seen = 0
        self._groups_kept = 0
        return unfiltered
