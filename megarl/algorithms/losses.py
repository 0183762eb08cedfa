"""Losses of single tokens, and the weights that add them up to the loss of an update."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def ppo(
    logprobs: Tensor, old: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Each token's clipped loss, and whether the clip acts on it."""
    ratio = (logprobs - old).clamp(-20, 20).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    acts = clipped > plain
    return torch.where(acts, clipped, plain), acts


def token_weights(mode: str, lengths: ArrayLike) -> NDArray[np.float64]:
    """For each response of a whole update, the weight of each of its tokens.

    The counts are in the weights, so micro-batches and ranks only ever add.
    """
    tokens = np.asarray(lengths, np.float64)
    divisor = {
        "token_mean": np.full_like(tokens, tokens.sum()),
        "seq_mean_token_mean": tokens * len(tokens),
        "seq_mean_token_sum": np.full_like(tokens, len(tokens)),
    }
    return 1 / divisor[mode]
