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

# The keywords that a policy loss may take.
KEYWORDS = (
    "logprobs",
    "old_logprobs",
    "advantages",
    "entropy",
    "sequence_log_ratio",
    "clip_low",
    "clip_high",
    "dual_clip",
)


def _ratio(log_ratio: Tensor) -> Tensor:
    """The ratio of two probabilities, bounded so that it can't overflow."""
    return log_ratio.clamp(-20, 20).exp()


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The worse of the plain loss and the clipped one, and where that is the clipped one."""
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    is_clipped = clipped > plain
    return torch.where(is_clipped, clipped, plain), is_clipped


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss. `dual_clip` caps the ratio where the advantage is negative."""
    ratio = _ratio(logprobs - old_logprobs)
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
    """GSPO's loss: its ratio has the whole response's value, and the token's gradient."""
    ratio = (logprobs - logprobs.detach() + sequence_log_ratio).clamp(max=10).exp()
    return _clipped(ratio, advantages, clip_low, clip_high)


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """CISPO's loss: the clip bounds a token's weight, and never takes its gradient away."""
    ratio = _ratio(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def likelihood(logprobs: Tensor) -> Tensor:
    """Supervised fine-tuning's loss."""
    return -logprobs


# The policy losses, which have no gradient where the advantage is 0.
LOSSES: dict[str, Callable[..., Any]] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def importance_weights(log_ratio: Tensor, settings: Importance) -> tuple[Tensor, Tensor]:
    """Importance weights from old less engine log-probs, and which of them were above the cap."""
    weights = _ratio(log_ratio)
    above = weights > (settings.cap or torch.inf)
    instead = settings.cap if settings.cap and settings.above_cap == "clamp" else 0
    return weights.masked_fill(above, instead), above


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The critic's clipped loss for each token, and where it clipped."""
    plain = (values - returns).square()
    clipped = (values.clamp(old - clip, old + clip) - returns).square()
    is_clipped = clipped > plain
    return torch.where(is_clipped, clipped, plain) / 2, is_clipped


def token_weights(mode: str, lengths: ArrayLike, norm_tokens: int = 1) -> NDArray[np.float64]:
    """For each response of a whole update, the weight of each of its tokens.

    The counts are in the weights, so micro-batches and ranks only ever add.
    """
    tokens = np.asarray(lengths, np.float64)
    divisors = {
        "token_mean": np.full_like(tokens, tokens.sum()),
        "seq_mean_token_mean": tokens * len(tokens),
        "seq_mean_token_sum": np.full_like(tokens, len(tokens)),
        "seq_mean_token_sum_norm": np.full_like(tokens, len(tokens) * norm_tokens),
    }
    return 1 / divisors[mode]
