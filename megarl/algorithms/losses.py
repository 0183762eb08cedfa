"""Losses of single tokens, and the weights that add them up to the loss of an update.

A policy loss names the keywords that it wants. It returns each token's loss, and may add where
it clipped.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from megarl.config.algorithm import Importance

KEYWORDS = (
    *("logprobs", "old_logprobs", "advantages", "entropy", "sequence_log_ratio"),
    *("clip_low", "clip_high", "dual_clip"),
)


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    acts = clipped > plain
    return torch.where(acts, clipped, plain), acts


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    if dual_clip:
        ratio = torch.where(advantages < 0, ratio.clamp(max=dual_clip), ratio)
    return _clipped(ratio, advantages, clip_low, clip_high)


def gspo(
    logprobs: Tensor,
    sequence_log_ratio: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
) -> tuple[Tensor, Tensor]:
    """The ratio has the value of the whole response's, and the gradient of the token's."""
    ratio = (logprobs - logprobs.detach() + sequence_log_ratio).clamp(max=10).exp()
    return _clipped(ratio, advantages, clip_low, clip_high)


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """The clip bounds a token's weight, and never takes its gradient away."""
    ratio = (logprobs.detach() - old_logprobs).clamp(-20, 20).exp()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def likelihood(logprobs: Tensor) -> Tensor:
    """Supervised fine-tuning's loss."""
    return -logprobs


# The policy losses, which have no gradient where the advantage is 0.
LOSSES: dict[str, Callable[..., Any]] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def importance_weights(log_ratio: Tensor, settings: Importance) -> tuple[Tensor, Tensor]:
    """From old less engine log-probs: the weights, and which were above the cap."""
    weights = log_ratio.clamp(-20, 20).exp()
    above = weights > (settings.cap or torch.inf)
    instead = (settings.cap or 0) * (settings.above_cap == "clamp")
    return weights.masked_fill(above, instead), above


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    plain = (values - returns).square()
    clipped = (values.clamp(old - clip, old + clip) - returns).square()
    acts = clipped > plain
    return torch.where(acts, clipped, plain) / 2, acts


def token_weights(mode: str, lengths: ArrayLike, norm_tokens: int = 1) -> NDArray[np.float64]:
    """For each response of a whole update, the weight of each of its tokens.

    The counts are in the weights, so micro-batches and ranks only ever add.
    """
    tokens = np.asarray(lengths, np.float64)
    divisor = {
        "token_mean": np.full_like(tokens, tokens.sum()),
        "seq_mean_token_mean": tokens * len(tokens),
        "seq_mean_token_sum": np.full_like(tokens, len(tokens)),
        "seq_mean_token_sum_norm": np.full_like(tokens, len(tokens) * norm_tokens),
    }
    return 1 / divisor[mode]
