"""Gives a batch its advantages, and the critic its targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megarl.algorithms import kl
from megarl.algorithms.advantages import GREEDY_REWARD, Array, lambda_returns
from megarl.algorithms.choice import Choice, choose_advantage
from megarl.config.algorithm import Algorithm
from megarl.data.summaries import Summaries
from megarl.errors import RunError
from megarl.monitor.metrics import Metrics, spread
from megarl.training.batch import Batch


class Estimate(NamedTuple):
    """What the estimator found for a batch."""

    advantages: Array  # each response's mean
    metrics: Metrics
    kl: float | None = None  # the mean over responses, if the reward has a KL term


class Estimator:
    """Turns rewards into advantages. It sees a response as its trained tokens alone."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._advantage = choose_advantage(algorithm)

    def early(self, summaries: Summaries) -> Array | None:
        """Each response's advantage, if it has one that needs no model's pass."""
        needs_passes = self._algorithm.kl_in_reward or self._algorithm.has_critic
        if not self._advantage or _is_by_token(self._advantage) or needs_passes or not summaries:
            return None
        return self._of_responses(self._advantage, summaries, _rewards(summaries))

    def __call__(self, batch: Batch, kl_coef: float) -> Estimate:
        """Writes the advantages into the packs, which must have been scored."""
        if not self._advantage:
            return Estimate(np.empty(0), {})
        algorithm = self._algorithm
        lengths = batch.lengths
        rewards = _rewards(batch.summaries)
        if batch.advantages is not None:
            metrics = spread("critic/advantages", batch.advantages, lengths)
            return Estimate(batch.advantages, metrics | spread("critic/rewards", rewards))

        metrics = {}
        reward_kl = None
        token_rewards = [np.append(np.zeros(lengths[i] - 1), rewards[i]) for i in batch.own]
        if algorithm.kl_in_reward:
            pairs = zip(batch.read("old"), batch.read("reference"), strict=True)
            terms = [kl.estimate(old - ref, algorithm.kl.estimator) for old, ref in pairs]
            token_rewards = [r - kl_coef * x for r, x in zip(token_rewards, terms, strict=True)]
            totals = batch.each(np.sum, terms)
            rewards -= kl_coef * totals
            reward_kl = float((totals / lengths).mean())
            metrics["actor/reward_kl_penalty"] = reward_kl

        values = []
        if algorithm.has_critic:
            values = batch.read("values")
            metrics |= self._write_targets(batch, token_rewards, values)

        if _is_by_token(self._advantage):
            advantages = self._of_tokens(self._advantage, batch, token_rewards, values)
        else:
            numbers = self._of_responses(self._advantage, batch.summaries, rewards)
            advantages = [np.full(lengths[i], numbers[i]) for i in batch.own]
        batch.write("advantage", advantages, batch.updates)
        metrics |= spread("critic/rewards", rewards) | _over_tokens("advantages", batch, advantages)
        return Estimate(batch.each(np.mean, advantages), metrics, reward_kl)

    def _of_responses(self, advantage: Choice, summaries: Summaries, rewards: Array) -> Array:
        weights = self._algorithm.reward_fields
        result = advantage(
            rewards=rewards.copy(),
            groups=summaries.column("group").copy(),
            lengths=summaries.column("response_tokens").astype(np.int64),
            fields={name: _field(summaries, name, "algorithm.reward_fields") for name in weights},
            field_weights=weights,
        )
        return _checked(advantage, result, len(rewards), "finite number for each response")

    def _of_tokens(
        self, advantage: Choice, batch: Batch, token_rewards: list[Array], values: list[Array]
    ) -> list[Array]:
        greedy_rewards = None
        if self._algorithm.has_greedy_baseline:
            greedy_rewards = _field(batch.summaries, GREEDY_REWARD, "remax")[batch.own]
        result = advantage(
            token_rewards=token_rewards,
            greedy_rewards=greedy_rewards,
            values=values,
            whiten=batch.whiten,
            gamma=self._algorithm.gamma,
            lam=self._algorithm.lam,
        )
        _checked(advantage, np.zeros(len(result)), len(batch.own), "array for each response")
        return [
            _checked(advantage, array, length, "finite number for each token")
            for array, length in zip(result, batch.lengths[batch.own], strict=True)
        ]

    def _write_targets(
        self, batch: Batch, token_rewards: list[Array], values: list[Array]
    ) -> Metrics:
        returns = [
            lambda_returns(own_rewards, own_values, self._algorithm.gamma, self._algorithm.lam)
            for own_rewards, own_values in zip(token_rewards, values, strict=True)
        ]
        batch.write("values", values, batch.critic_updates)
        batch.write("returns", returns, batch.critic_updates)
        _, missed = batch.moments([r - v for r, v in zip(returns, values, strict=True)])
        _, variance = batch.moments(returns)
        return {
            "critic/vf_explained_var": 1 - missed / (variance + 1e-5),
            **_over_tokens("values", batch, values),
            **_over_tokens("returns", batch, returns),
        }


def _is_by_token(advantage: Choice) -> bool:
    return "token_rewards" in advantage.wants


def _rewards(summaries: Summaries) -> Array:
    return summaries.column("reward").copy()


def _field(summaries: Summaries, name: str, setting: str) -> Array:
    """A field of each sample's reward. Where the reward failed, or it isn't finite, it is 0."""
    values = summaries.extra(name)
    if name == "score":
        values = np.where(np.isnan(values), summaries.column("reward"), values)
    lacking = np.flatnonzero(np.isnan(values) & ~summaries.column("failed"))
    if len(lacking):
        available = ", ".join({"score": 0, **summaries[lacking[0]].extras})
        raise RunError(f"{setting} needs the field {name}, and a sample has only {available}.")
    return np.nan_to_num(values, posinf=0, neginf=0)


def _checked(advantage: Choice, result: Any, count: int, what: str) -> Array:
    array = np.asarray(result, np.float64)
    if array.shape != (count,) or not np.isfinite(array).all():
        raise RunError(
            f"{advantage.setting} must give one {what}, {count} here, "
            f"and gave {np.array2string(array, threshold=8)} of shape {array.shape}."
        )
    return array


def _over_tokens(name: str, batch: Batch, arrays: Sequence[Array]) -> Metrics:
    return {
        f"critic/{name}/mean": batch.each(np.sum, arrays).sum() / batch.lengths.sum(),
        f"critic/{name}/max": batch.each(np.max, arrays).max(),
        f"critic/{name}/min": batch.each(np.min, arrays).min(),
    }
