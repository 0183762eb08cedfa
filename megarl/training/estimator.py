"""Gives a batch its advantages, and the critic its targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megarl.algorithms import kl
from megarl.algorithms.advantages import Array, lambda_returns
from megarl.algorithms.choice import choose_advantage
from megarl.config.algorithm import Algorithm
from megarl.data.sample import Summary
from megarl.errors import RunError
from megarl.monitor.metrics import Metrics, spread
from megarl.training.batch import Batch


class Estimate(NamedTuple):
    """What the estimator found for a batch."""

    advantages: Array  # each response's mean
    metrics: Metrics
    kl: float | None = None  # the mean over responses, if the reward has a KL term


class Estimator:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._advantage = algorithm, choose_advantage(algorithm)
        self._by_token = "token_rewards" in self._advantage.wants

    def early(self, summaries: Sequence[Summary]) -> Array | None:
        """Each response's advantage, if no model's pass is needed for it."""
        if self._by_token or self._algorithm.kl_in_reward or self._algorithm.has_critic:
            return None
        return self._of_responses(summaries, np.array([s.reward for s in summaries], float))

    def __call__(self, batch: Batch, kl_coef: float) -> Estimate:
        """Writes the advantages into the packs, which must have been scored."""
        algorithm, lengths = self._algorithm, batch.lengths
        rewards, metrics = np.array([s.reward for s in batch.summaries], float), Metrics()
        if batch.advantages is not None:
            metrics = spread("critic/advantages", batch.advantages, lengths)
            return Estimate(batch.advantages, metrics | spread("critic/rewards", rewards))

        token_rewards = [np.append(np.zeros(lengths[i] - 1), rewards[i]) for i in batch.own]
        reward_kl = None
        if algorithm.kl_in_reward:
            pairs = zip(batch.read("old"), batch.read("reference"), strict=True)
            terms = [kl.estimate(old - ref, algorithm.kl.estimator) for old, ref in pairs]
            token_rewards = [r - kl_coef * x for r, x in zip(token_rewards, terms, strict=True)]
            totals = batch.each(np.sum, terms)
            rewards -= kl_coef * totals
            reward_kl = float((totals / lengths).mean())
            metrics["actor/reward_kl_penalty"] = reward_kl
        values = batch.read("values") if algorithm.has_critic else []
        if algorithm.has_critic:
            metrics |= self._targets(batch, token_rewards, values)

        if self._by_token:
            offered = {"token_rewards": token_rewards, "values": values, "whiten": batch.whiten}
            result = self._advantage(**offered, gamma=algorithm.gamma, lam=algorithm.lam)
            self._checked(np.zeros(len(result)), len(batch.own), "array for each response")
            advantages = [
                self._checked(x, n, "finite number for each token")
                for x, n in zip(result, lengths[batch.own], strict=True)
            ]
        else:
            numbers = self._of_responses(batch.summaries, rewards)
            advantages = [np.full(lengths[i], numbers[i]) for i in batch.own]
        batch.write("advantage", advantages, batch.updates)
        metrics |= spread("critic/rewards", rewards) | _over_tokens("advantages", batch, advantages)
        return Estimate(batch.each(np.mean, advantages), metrics, reward_kl)

    def _of_responses(self, summaries: Sequence[Summary], rewards: Array) -> Array:
        groups, lengths = np.array([(s.key.group, s.response_tokens) for s in summaries]).T
        result = self._advantage(rewards=rewards.copy(), groups=groups, lengths=lengths)
        return self._checked(result, len(rewards), "finite number for each response")

    def _targets(self, batch: Batch, token_rewards: list[Array], values: list[Array]) -> Metrics:
        gamma, lam = self._algorithm.gamma, self._algorithm.lam
        pairs = zip(token_rewards, values, strict=True)
        returns = [lambda_returns(r, v, gamma, lam) for r, v in pairs]
        batch.write("values", values, batch.critic_updates)
        batch.write("returns", returns, batch.critic_updates)
        missed = batch.moments([r - v for r, v in zip(returns, values, strict=True)])[1]
        return {
            "critic/vf_explained_var": 1 - missed / (batch.moments(returns)[1] + 1e-5),
            **_over_tokens("values", batch, values),
            **_over_tokens("returns", batch, returns),
        }

    def _checked(self, result: Any, count: int, what: str) -> Array:
        array = np.asarray(result, np.float64)
        if array.shape != (count,) or not np.isfinite(array).all():
            raise RunError(
                f"{self._advantage.setting} must give one {what}, {count} here, "
                f"and gave {np.array2string(array, threshold=8)} of shape {array.shape}."
            )
        return array


def _over_tokens(name: str, batch: Batch, arrays: Sequence[Array]) -> Metrics:
    return {
        f"critic/{name}/mean": batch.each(np.sum, arrays).sum() / batch.lengths.sum(),
        f"critic/{name}/max": batch.each(np.max, arrays).max(),
        f"critic/{name}/min": batch.each(np.min, arrays).min(),
    }
