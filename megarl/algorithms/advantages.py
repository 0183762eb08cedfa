"""Advantage estimators, which turn rewards into advantages.

An estimator names the keywords that it wants. One that takes `token_rewards` works on some of a
step's responses, and returns an array for each. Any other sees the whole step, and returns a
number for each response.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Whiten = Callable[[Sequence[Array]], list[Array]]
# The keywords that each kind of estimator may take.
OF_RESPONSES = ("rewards", "groups", "lengths", "fields", "field_weights")
OF_TOKENS = ("token_rewards", "values", "gamma", "lam", "whiten", "greedy_rewards")
GREEDY_REWARD = "greedy_reward"  # the field in which a sample has ReMax's baseline


class _GroupStatistics(NamedTuple):
    """Each field has a number for each response."""

    centred: Array  # its reward less its group's mean
    size: Array  # the sum of its group's weights
    variance: Array  # its group's population variance

    @property
    def sample_variance(self) -> Array:
        return self.variance * self.size / np.maximum(self.size - 1, 1)


def _statistics(rewards: ArrayLike, groups: ArrayLike, weights: ArrayLike = 1) -> _GroupStatistics:
    scores = np.asarray(rewards, np.float64)
    mass = np.broadcast_to(np.asarray(weights, np.float64), scores.shape)
    _, first, group = np.unique(np.asarray(groups), return_index=True, return_inverse=True)
    size = np.bincount(group, mass)[group].astype(np.float64)
    # Measured from a member, equal rewards are exactly 0: no rounding residue gets amplified.
    shifted = scores - scores[first][group]
    centred = shifted - np.bincount(group, mass * shifted)[group] / size
    variance = np.bincount(group, mass * centred**2)[group] / size
    return _GroupStatistics(centred, size, variance)


def grpo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """(reward - group mean) / (group sample deviation + 1e-6). A group of one keeps its reward."""
    group = _statistics(rewards, groups)
    deviation = np.where(group.size > 1, np.sqrt(group.sample_variance), 1)
    return np.where(group.size > 1, group.centred, reward(rewards)) / (deviation + 1e-6)


def dr_grpo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """The reward less its group's mean. A group of one keeps its reward."""
    group = _statistics(rewards, groups)
    return np.where(group.size > 1, group.centred, reward(rewards))


def rloo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """The reward less the mean of the others in its group."""
    size = _statistics(rewards, groups).size
    return dr_grpo(rewards, groups) * size / np.maximum(size - 1, 1)


def reinforce_pp_baseline(rewards: ArrayLike, groups: ArrayLike, lengths: ArrayLike) -> Array:
    """The reward less its group's mean, whitened over all the step's tokens."""
    return _whitened(dr_grpo(rewards, groups), lengths)


def _whitened(advantages: Array, lengths: ArrayLike) -> Array:
    step = _statistics(advantages, np.zeros_like(advantages), lengths)
    return step.centred / np.sqrt(step.sample_variance + 1e-8)


def gpg(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """The reward less its group's mean, over the step's share of rewards that are not 0."""
    scores = reward(rewards)
    rewarded = int(np.count_nonzero(scores))
    return dr_grpo(scores, groups) * len(scores) / max(rewarded, 1)


def gdpo(
    fields: Mapping[str, ArrayLike],
    field_weights: Mapping[str, float],
    groups: ArrayLike,
    lengths: ArrayLike,
) -> Array:
    """The weighted sum of each field's `grpo`, whitened over all the step's tokens."""
    terms = [weight * grpo(fields[name], groups) for name, weight in field_weights.items()]
    return _whitened(np.sum(terms, axis=0), lengths)


def group_norm(rewards: ArrayLike, groups: ArrayLike, lengths: ArrayLike) -> Array:
    """AReaL's GRPO, in which a group's mean and population deviation are over its tokens."""
    group = _statistics(rewards, groups, lengths)
    return group.centred / (np.sqrt(group.variance) + 1e-5)


def batch_norm(rewards: ArrayLike, lengths: ArrayLike) -> Array:
    """`group_norm` with the whole step as one group."""
    return group_norm(rewards, np.zeros_like(lengths), lengths)


def reward(rewards: ArrayLike) -> Array:
    """The reward itself, with no baseline."""
    return np.asarray(rewards, np.float64)


def discounted(terms: Array, factor: float) -> Array:
    """x[t] + factor x[t+1] + factor² x[t+2] + ..., in strides that double."""
    sums = np.array(terms, np.float64)
    stride = 1
    while stride < len(sums):
        sums[:-stride] += factor**stride * sums[stride:]
        stride *= 2
    return sums


def lambda_returns(token_rewards: Array, values: Array, gamma: float, lam: float) -> Array:
    """The critic's targets. Past the end the value is 0, for a cut response too."""
    td_errors = token_rewards + gamma * np.append(values[1:], 0) - values
    return values + discounted(td_errors, gamma * lam)


def gae(
    token_rewards: Sequence[Array],
    values: Sequence[Array],
    gamma: float,
    lam: float,
    whiten: Whiten,
) -> list[Array]:
    """Generalised advantage estimation, whitened over all the step's tokens."""
    advantages = [
        lambda_returns(own_rewards, own_values, gamma, lam) - own_values
        for own_rewards, own_values in zip(token_rewards, values, strict=True)
    ]
    return whiten(advantages)


def reinforce_pp(token_rewards: Sequence[Array], gamma: float, whiten: Whiten) -> list[Array]:
    """Each token's discounted return, whitened over all the step's tokens."""
    return whiten([discounted(rewards, gamma) for rewards in token_rewards])


def remax(token_rewards: Sequence[Array], greedy_rewards: Sequence[float]) -> list[Array]:
    """Each token's return, less the reward of the greedy response to its prompt."""
    pairs = zip(token_rewards, greedy_rewards, strict=True)
    return [discounted(rewards, 1) - baseline for rewards, baseline in pairs]


# By the name that `algorithm.advantage` takes.
ADVANTAGES: dict[str, Callable[..., Any]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_pp": reinforce_pp,
    "reinforce_pp_baseline": reinforce_pp_baseline,
    "gae": gae,
    "gpg": gpg,
    "gdpo": gdpo,
    "remax": remax,
    "group_norm": group_norm,
    "batch_norm": batch_norm,
    "reward": reward,
}
