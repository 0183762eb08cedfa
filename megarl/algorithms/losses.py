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
    "sequence_clipped_log_ratio",
    "tau_positive",
    "tau_negative",
)


def ratio_of(log_ratio: Tensor) -> Tensor:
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
    ratio = ratio_of(logprobs - old_logprobs)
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
    ratio = ratio_of(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def sapo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    tau_positive: float,
    tau_negative: float,
) -> Tensor:
    """SAPO's loss: a sigmoid gate in place of the clip, with a slope of 1 at a ratio of 1."""
    ratio = ratio_of(logprobs - old_logprobs)
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    gate = torch.sigmoid(tau * (ratio - 1)) * 4 / tau
    return -advantages * gate


def clipped_log_ratio(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """GMPO's log-ratio, clipped only on the side that the advantage pushes it to."""
    return torch.where(advantages > 0, log_ratio.clamp(max=high), log_ratio.clamp(min=-low))


def gmpo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    sequence_clipped_log_ratio: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
) -> tuple[Tensor, Tensor]:
    """GMPO's loss: its ratio is the geometric mean of a response's clipped ratios."""
    log_ratio = logprobs - old_logprobs
    clipped = clipped_log_ratio(log_ratio, advantages, clip_low, clip_high)
    ratio = ratio_of(clipped - clipped.detach() + sequence_clipped_log_ratio)
    return -advantages * ratio, (clipped != log_ratio) & (advantages != 0)


def _dppo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, too_far: Tensor, cap: float | None
) -> tuple[Tensor, Tensor]:
    """DPPO's loss, in which a token has no gradient once it is too far along its advantage."""
    log_ratio = logprobs.detach() - old_logprobs
    masked = too_far & (log_ratio * advantages > 0)
    weight = ratio_of(log_ratio).clamp(max=cap or torch.inf).masked_fill(masked, 0)
    return -weight * advantages * logprobs, masked


def dppo_tv(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """DPPO's loss, where the clips bound the change of a token's probability."""
    distance = (logprobs.detach().exp() - old_logprobs.exp()).abs()
    too_far = distance > torch.where(advantages > 0, clip_high, clip_low)
    return _dppo(logprobs, old_logprobs, advantages, too_far, dual_clip)


def dppo_kl(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """DPPO's loss, where the clips bound the KL over two outcomes: this token, or another."""
    now = logprobs.detach()
    old = old_logprobs.exp()
    others = ((1 - old + 1e-8) / (1 - now.exp() + 1e-8)).log()
    distance = old * (old_logprobs - now) + (1 - old) * others
    too_far = distance > torch.where(advantages > 0, clip_high, clip_low)
    return _dppo(logprobs, old_logprobs, advantages, too_far, dual_clip)


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The plain policy gradient, with no ratio and no clip."""
    return -advantages * logprobs


def likelihood(logprobs: Tensor) -> Tensor:
    """Supervised fine-tuning's loss."""
    return -logprobs


def nothing(logprobs: Tensor) -> Tensor:
    """The policy loss of distillation, which has only the teacher's term."""
    return torch.zeros_like(logprobs)


# The policy losses, which have no gradient where the advantage is 0.
LOSSES: dict[str, Callable[..., Any]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "gmpo": gmpo,
    "dppo_tv": dppo_tv,
    "dppo_kl": dppo_kl,
    "reinforce": reinforce,
}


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
