"""The KL as a part of the reward, and the adaptive weight. The head computes it for the loss."""

import numpy as np

from megarl.algorithms.advantages import Array
from megarl.config.algorithm import KL


def estimate(d: Array, estimator: str) -> Array:
    """`d` is each token's log-prob less the reference's."""
    x = np.clip(-d, -20, 20)
    return {"k1": d, "k2": d * d / 2, "k3": np.minimum(np.expm1(x) - x, 10)}[estimator]


def adapt(coef: float, kl: float, responses: int, settings: KL) -> float:
    """The next step's weight."""
    if settings.target is None:
        return coef
    error = min(max(kl / settings.target - 1, -0.2), 0.2)
    return coef * (1 + error * min(responses / settings.horizon, 1))  # so it never turns negative
