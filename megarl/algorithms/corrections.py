"""Corrections for the gap between the policy that trains and the engine that sampled.

Each takes the tokens' `log_ratio`: the trainer's log-prob less the engine's.
"""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from megarl.algorithms.losses import ratio_of
from megarl.config.corrections import Criterion, Importance, Limit


class Responses(Protocol):
    """Gives each token a figure of its whole response."""

    def sum(self, values: Tensor) -> Tensor: ...

    def mean(self, values: Tensor) -> Tensor: ...

    def max(self, values: Tensor) -> Tensor: ...


def importance_weights(log_ratio: Tensor, settings: Importance) -> tuple[Tensor, Tensor]:
    """The importance weights within their limits, and which of them were above the cap."""
    weights = ratio_of(log_ratio)
    above = weights > (settings.cap or torch.inf)
    instead = settings.cap if settings.cap and settings.above_cap == "clamp" else 0
    weights = weights.masked_fill(weights < settings.floor, 0)
    return weights.masked_fill(above, instead), above


def kept_tokens(
    log_ratio: Tensor, limits: Mapping[Criterion, Limit], responses: Responses | None = None
) -> Tensor:
    """Whether each token is within all the limits of `algorithm.rejection`.

    Only the limits on whole responses need `responses`.
    """
    bounded = log_ratio.clamp(-20, 20)
    estimates = {"k1": -bounded, "k2": bounded.square() / 2, "k3": bounded.expm1() - bounded}
    kept = torch.ones_like(log_ratio, dtype=torch.bool)
    for name, limit in limits.items():
        *scope, estimator = name.split("_")
        values = estimates[estimator]
        if scope != ["token"]:
            values = getattr(responses, scope[-1])(values)
        low, high = _range(estimator, limit)
        kept &= (values >= low) & (values <= high)
    return kept


def _range(estimator: str, limit: Limit) -> tuple[float, float]:
    """What an estimate may be. The limits of k1 are on the ratio, of which it is the logarithm."""
    if isinstance(limit, list):
        return math.log(limit[0]), math.log(limit[1])
    if estimator == "k1":
        return -math.log(limit), math.log(limit)
    return -math.inf, limit
