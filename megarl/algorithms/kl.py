"""The KL as a part of the reward, and the adaptive weight. The head computes it for the loss."""

import numpy as np

from megarl.algorithms.advantages import Array
from megarl.config.algorithm import KL

_MAX_ERROR = 0.2  # the most that an adaptive weight moves in one horizon


def estimate(log_ratio: Array, estimator: str) -> Array:
    """Each token's estimate of the KL, from its log-prob less the reference's."""
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio * log_ratio / 2
    reverse = np.clip(-log_ratio, -20, 20)
    return np.minimum(np.expm1(reverse) - reverse, 10)


def adapt(coef: float, kl: float, responses: int, settings: KL) -> float:
    """The next step's weight of the KL, after a step of so many responses measured `kl`."""
    if settings.target is None:
        return coef
    error = min(max(kl / settings.target - 1, -_MAX_ERROR), _MAX_ERROR)
    horizons = min(responses / settings.horizon, 1)  # so that the weight never turns negative
    return coef * (1 + error * horizons)
