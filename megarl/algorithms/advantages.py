"""Rewards to advantages.

An estimator names the keywords that it wants. With `token_rewards` it works on some responses
and returns an array for each. Otherwise it sees the whole step, and returns a number a response.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Whiten = Callable[[Sequence[Array]], list[Array]]
OF_RESPONSES = ("rewards", "groups", "lengths")
OF_TOKENS = ("token_rewards", "values", "gamma", "lam", "whiten")


def _centred(
    rewards: ArrayLike, groups: ArrayLike, weights: ArrayLike = 1
) -> tuple[Array, Array, Array]:
    """For each response: reward less its group's mean, and the group's weight and variance."""
    scores = np.asarray(rewards, np.float64)
    mass = np.broadcast_to(np.asarray(weights, np.float64), scores.shape)
    _, first, group = np.unique(np.asarray(groups), return_index=True, return_inverse=True)
    total = np.bincount(group, mass)[group].astype(np.float64)
    # Measured from a member, equal rewards are exactly 0: no rounding residue gets amplified.
    shifted = scores - scores[first][group]
    centred = shifted - np.bincount(group, mass * shifted)[group] / total
    return centred, total, np.bincount(group, mass * centred**2)[group] / total


def grpo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """(reward - group mean) / (group sample deviation + 1e-6). A group of one keeps its reward."""
    _, size, variance = _centred(rewards, groups)
    deviation = np.where(size > 1, np.sqrt(variance * size / np.maximum(size - 1, 1)), 1)
    return dr_grpo(rewards, groups) / (deviation + 1e-6)


def dr_grpo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    centred, size, _ = _centred(rewards, groups)
    return np.where(size > 1, centred, reward(rewards))


def rloo(rewards: ArrayLike, groups: ArrayLike) -> Array:
    """Reward less the mean of the others in the group."""
    size = _centred(rewards, groups)[1]
    return dr_grpo(rewards, groups) * size / np.maximum(size - 1, 1)


def reinforce_pp_baseline(rewards: ArrayLike, groups: ArrayLike, lengths: ArrayLike) -> Array:
    baselined = dr_grpo(rewards, groups)
    centred, tokens, variance = _centred(baselined, np.zeros_like(baselined), lengths)
    return centred / np.sqrt(variance * tokens / np.maximum(tokens - 1, 1) + 1e-8)


def group_norm(rewards: ArrayLike, groups: ArrayLike, lengths: ArrayLike) -> Array:
    """AReaL's: the mean and the population deviation are over tokens."""
    centred, _, variance = _centred(rewards, groups, lengths)
    return centred / (np.sqrt(variance) + 1e-5)


def batch_norm(rewards: ArrayLike, lengths: ArrayLike) -> Array:
    return group_norm(rewards, np.zeros_like(lengths), lengths)


def reward(rewards: ArrayLike) -> Array:
    return np.asarray(rewards, np.float64)


def discounted(terms: Array, factor: float) -> Array:
    """x[t] + factor x[t+1] + factor² x[t+2] + ..., in strides that double."""
    sums, stride = np.array(terms, np.float64), 1
    while stride < len(sums):
        sums[:-stride] += factor**stride * sums[stride:]
        stride *= 2
    return sums


def lambda_returns(token_rewards: Array, values: Array, gamma: float, lam: float) -> Array:
    """What the critic should have said. Past the end the value is 0, for a cut response too."""
    surprises = token_rewards + gamma * np.append(values[1:], 0) - values
    return values + discounted(surprises, gamma * lam)


def gae(
    token_rewards: Sequence[Array],
    values: Sequence[Array],
    gamma: float,
    lam: float,
    whiten: Whiten,
) -> list[Array]:
    pairs = zip(token_rewards, values, strict=True)
    return whiten([lambda_returns(r, v, gamma, lam) - v for r, v in pairs])


def reinforce_pp(token_rewards: Sequence[Array], gamma: float, whiten: Whiten) -> list[Array]:
    return whiten([discounted(rewards, gamma) for rewards in token_rewards])


ADVANTAGES: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (
        *(grpo, dr_grpo, rloo, reinforce_pp, reinforce_pp_baseline),
        *(gae, group_norm, batch_norm, reward),
    )
}
