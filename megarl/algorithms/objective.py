"""The actor's loss on some tokens, with the figures that are logged beside it."""

import torch
from torch import Tensor

from megarl.algorithms.choice import choose_loss
from megarl.algorithms.losses import importance_weights
from megarl.config.algorithm import Algorithm
from megarl.errors import RunError

# Summed with the loss's weights, and so means over an update.
WEIGHTED = ("actor/loss", "actor/pg_loss", "actor/kl_loss")
# Summed plainly, to be divided by the number of tokens.
GAPS = ("training/rollout_logprob_gap", "training/rollout_probs_diff_mean")
STALE = ("staleness/logprob_gap", "staleness/token_ratio")
CLIPS = ("actor/pg_clipfrac", "actor/pg_clipfrac_lower")
IMPORTANCE = ("rollout_corr/rollout_is_mean", "rollout_corr/rollout_is_ratio_fraction_high")
PER_TOKEN = (
    *("actor/entropy", "actor/kl_per_token", "actor/ppo_kl"),
    *(*CLIPS, *GAPS, *STALE, *IMPORTANCE),
)


class Objective:
    def __init__(self, settings: Algorithm) -> None:
        self.settings, self._policy = settings, choose_loss(settings)
        self.kl_coef = settings.kl.coef * settings.kl_in_loss  # an adaptive weight changes it

    def needs_sequences(self, on_policy: bool) -> bool:
        """Whether the columns must have `sequence_log_ratio` and `sequence_log_weight`."""
        ratio = "sequence_log_ratio" in self._policy.wants and not on_policy
        return ratio or self.settings.importance.level == "sequence"

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, kl: Tensor, columns: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """These tokens' share of the update's loss, and their sums for WEIGHTED and PER_TOKEN.

        Without an `old` column, this pass is the old policy.
        """
        settings, old = self.settings, columns.get("old", logprobs.detach())
        weights, engine, advantages = (columns[k] for k in ("weight", "engine", "advantage"))
        zero = torch.zeros_like(weights)
        result = self._policy(
            logprobs=logprobs,
            old_logprobs=old,
            advantages=advantages,
            entropy=entropy,
            sequence_log_ratio=columns.get("sequence_log_ratio", zero),
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            dual_clip=settings.dual_clip,
        )
        policy, clipped = result if isinstance(result, tuple) else (result, zero)
        if not isinstance(policy, Tensor) or policy.shape != logprobs.shape:
            raise RunError(f"{self._policy.setting} must return a loss for each token, not a sum.")
        importance = above = lower = zero
        if (level := settings.importance.level) != "none":
            log_ratio = old - engine if level == "token" else columns["sequence_log_weight"]
            importance, above = importance_weights(log_ratio, settings.importance)
            policy = policy * importance
        losses = weights * (policy + self.kl_coef * kl - settings.entropy_coef * entropy)
        with torch.no_grad():
            if settings.dual_clip and "dual_clip" in self._policy.wants:
                lower = (advantages < 0) & ((logprobs - old).exp() > settings.dual_clip)
            weighted = [losses, weights * policy, weights * kl]
            # A stale token's gap is the policy's own drift, and says nothing of the weight sync.
            gap, stale = (old - engine).abs(), 1 - columns["fresh"] if "fresh" in columns else zero
            gaps = [x * (1 - stale) for x in (gap, (old.exp() - engine.exp()).abs())]
            gaps += [gap * stale, stale]
            plain = [entropy, kl, old - logprobs, clipped, lower, *gaps, importance, above]
            sums = torch.stack([x.float() for x in (*weighted, *plain)]).sum(1)
        return losses.sum(), sums

    def unmeasured(self) -> list[str]:
        """The tags that mean nothing under these settings. They are unknown, not 0."""
        tags = [] if self.settings.kl_in_loss else ["actor/kl_loss", "actor/kl_per_token"]
        return [*tags, *IMPORTANCE * (self.settings.importance.level == "none")]
