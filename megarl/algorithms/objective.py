"""The actor's loss on some tokens, with the figures that are logged beside it."""

import torch
from torch import Tensor

from megarl.algorithms.losses import ppo
from megarl.config.algorithm import Algorithm

# Summed with the loss's weights, and so means over an update.
WEIGHTED = ("actor/loss", "actor/pg_loss", "actor/kl_loss")
# Summed plainly, to be divided by the number of tokens.
GAPS = ("training/rollout_logprob_gap", "training/rollout_probs_diff_mean")
PER_TOKEN = ("actor/entropy", "actor/pg_clipfrac", "actor/ppo_kl", *GAPS)


def actor_loss(
    settings: Algorithm, logprobs: Tensor, entropy: Tensor, kl: Tensor, columns: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """These tokens' share of the update's loss, and their sums for WEIGHTED and PER_TOKEN.

    Without an `old` column, the weights are still those that sampled the tokens.
    """
    old, weights, engine = (
        columns.get("old", logprobs.detach()),
        columns["weight"],
        columns["engine"],
    )
    policy, clipped = ppo(
        logprobs, old, columns["advantage"], settings.clip_low, settings.clip_high
    )
    losses = weights * (policy + settings.kl.coef * kl - settings.entropy_coef * entropy)
    with torch.no_grad():
        weighted = [losses, weights * policy, weights * kl]
        gaps = [(old - engine).abs(), (old.exp() - engine.exp()).abs()]
        sums = torch.stack([*weighted, entropy, clipped.float(), old - logprobs, *gaps]).sum(1)
    return losses.sum(), sums
