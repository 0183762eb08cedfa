"""The actor's loss on some tokens, with the figures that are logged beside it."""

import torch
from torch import Tensor

from megarl.algorithms.choice import choose_loss
from megarl.algorithms.corrections import Responses, importance_weights, kept_tokens
from megarl.algorithms.distillation import sampled_kl, teacher_losses
from megarl.algorithms.losses import clipped_log_ratio
from megarl.config.algorithm import Algorithm
from megarl.config.teacher import TEACHER, Teacher
from megarl.errors import RunError

LOSS = "actor/loss"
POLICY_LOSS = "actor/pg_loss"
SUPERVISED_LOSS = "train/loss"
KL_LOSS = "actor/kl_loss"
ENTROPY = "actor/entropy"
KL_PER_TOKEN = "actor/kl_per_token"
TEACHER_LOSS = "teacher/loss"
TEACHER_KL = "teacher/kl_per_token"
OLD_POLICY_KL = "actor/ppo_kl"
STALE_GAP = "staleness/logprob_gap"
STALE_SHARE = "staleness/token_ratio"
GAPS = ("training/rollout_logprob_gap", "training/rollout_probs_diff_mean")
CLIPS = ("actor/pg_clipfrac", "actor/pg_clipfrac_lower")
IMPORTANCE = ("rollout_corr/rollout_is_mean", "rollout_corr/rollout_is_ratio_fraction_high")
REJECTED = "rollout_corr/rollout_rs_masked_fraction"

# Summed with the loss's weights, and so means over an update.
WEIGHTED = (LOSS, POLICY_LOSS, KL_LOSS, TEACHER_LOSS)
# Summed plainly, to be divided by the number of tokens.
PER_TOKEN = (
    ENTROPY,
    KL_PER_TOKEN,
    TEACHER_KL,
    OLD_POLICY_KL,
    *CLIPS,
    *GAPS,
    STALE_GAP,
    STALE_SHARE,
    *IMPORTANCE,
    REJECTED,
)
_SEQUENCE_RATIOS = {"sequence_log_ratio", "sequence_clipped_log_ratio"}


class Objective:
    """The algorithm's loss of each token, with its KL, entropy and teacher's terms."""

    def __init__(self, settings: Algorithm, teacher: Teacher | None = None) -> None:
        self.settings = settings
        self._teacher = teacher
        self.kl_coef = settings.kl.coef if settings.kl_in_loss else 0.0  # which may adapt
        self.mean_importance = 1.0  # of the update, if the weights are normalised
        self._policy = choose_loss(settings)

    def needs_sequences(self, on_policy: bool) -> bool:
        """Whether the columns must have those of `by_response`."""
        has_ratio = not _SEQUENCE_RATIOS.isdisjoint(self._policy.wants) and not on_policy
        rejects_responses = any(name.startswith("seq") for name in self.settings.rejection)
        return has_ratio or rejects_responses or self.settings.importance.level == "sequence"

    def by_response(
        self, logprobs: Tensor, columns: dict[str, Tensor], responses: Responses
    ) -> dict[str, Tensor]:
        """The columns in which a token has a figure of its whole response."""
        settings = self.settings
        log_ratio = logprobs - columns.get("old", logprobs)
        to_engine = self._log_ratio_to_engine(logprobs, columns)
        found = {}
        if "sequence_log_ratio" in self._policy.wants:
            found["sequence_log_ratio"] = responses.mean(log_ratio)
        if "sequence_clipped_log_ratio" in self._policy.wants:
            clips = (settings.clip_low, settings.clip_high)
            clipped = clipped_log_ratio(log_ratio, columns["advantage"], *clips)
            found["sequence_clipped_log_ratio"] = responses.mean(clipped)
        if settings.importance.level == "sequence":
            found["sequence_log_weight"] = responses.sum(to_engine)
        if settings.rejection:
            found["kept"] = kept_tokens(to_engine, settings.rejection, responses).float()
        return found

    def importance_sums(
        self, logprobs: Tensor, columns: dict[str, Tensor], responses: Responses
    ) -> Tensor:
        """These tokens' part of the sum of the importance weights, and of their count."""
        log_ratio = self._log_ratio_to_engine(logprobs, columns)
        counts = torch.ones_like(log_ratio)
        if self.settings.importance.level == "sequence":
            log_ratio = responses.sum(log_ratio)
            counts = counts / responses.sum(counts)
        weights, _ = importance_weights(log_ratio, self.settings.importance)
        return torch.stack([weights * counts, counts]).double().sum(1)

    def _log_ratio_to_engine(self, logprobs: Tensor, columns: dict[str, Tensor]) -> Tensor:
        """Of the old policy, or of the present one where the engine is the old policy."""
        trainer = logprobs.detach()
        if self.settings.old_logprobs == "trainer":
            trainer = columns.get("old", trainer)
        return trainer - columns["engine"]

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, kl: Tensor, columns: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """These tokens' share of the update's loss, and their sums for WEIGHTED and PER_TOKEN.

        Without an `old` column, this pass is the old policy. `kl` is the head's: to the teacher
        if that is exact, and otherwise to the reference.
        """
        settings = self.settings
        weights = columns["weight"]
        engine = columns["engine"]
        zero = torch.zeros_like(weights)
        old = columns.get("old", logprobs.detach())
        advantages = columns["advantage"] if settings.has_advantages else zero

        result = self._policy(
            logprobs=logprobs,
            old_logprobs=old,
            advantages=advantages,
            entropy=entropy,
            sequence_log_ratio=columns.get("sequence_log_ratio", zero),
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            dual_clip=settings.dual_clip,
            sequence_clipped_log_ratio=columns.get("sequence_clipped_log_ratio", zero),
            tau_positive=settings.tau_positive,
            tau_negative=settings.tau_negative,
        )
        policy, clipped = result if isinstance(result, tuple) else (result, zero)
        if not isinstance(policy, Tensor) or policy.shape != logprobs.shape:
            raise RunError(f"{self._policy.setting} must return a loss for each token, not a sum.")

        importance = zero
        above_cap = zero
        if settings.importance.level != "none":
            log_ratio = columns.get("sequence_log_weight")
            if log_ratio is None:
                log_ratio = self._log_ratio_to_engine(logprobs, columns)
            importance, above_cap = importance_weights(log_ratio, settings.importance)
            policy = policy * importance / self.mean_importance
        rejected = zero
        if settings.rejection:
            kept = columns.get("kept")
            if kept is None:  # all the limits are on single tokens
                to_engine = self._log_ratio_to_engine(logprobs, columns)
                kept = kept_tokens(to_engine, settings.rejection).float()
            weights = weights * kept
            rejected = 1 - kept

        teacher = self._teacher
        teacher_kl = zero
        taught = zero
        if teacher:
            kl, teacher_kl = self._both_kls(teacher, kl, logprobs, columns)
            taught = teacher_losses(teacher_kl, logprobs, old, teacher, settings)
            if settings.importance.level != "none" and teacher.placement == "advantage":
                taught = taught * importance / self.mean_importance
        losses = weights * (policy + self.kl_coef * kl - settings.entropy_coef * entropy)
        if teacher:
            losses = losses + weights * teacher.coef * taught

        with torch.no_grad():
            dual_clipped = zero
            if settings.dual_clip and "dual_clip" in self._policy.wants:
                dual_clipped = (advantages < 0) & ((logprobs - old).exp() > settings.dual_clip)
            # A stale token's gap is the policy's own drift, and says nothing of the weight sync.
            stale = 1 - columns["fresh"] if "fresh" in columns else zero
            gap = (old - engine).abs()
            probability_gap = (old.exp() - engine.exp()).abs()
            figures = {
                LOSS: losses,
                POLICY_LOSS: weights * policy,
                KL_LOSS: weights * kl,
                TEACHER_LOSS: weights * taught,
                TEACHER_KL: teacher_kl,
                ENTROPY: entropy,
                KL_PER_TOKEN: kl,
                OLD_POLICY_KL: old - logprobs,
                CLIPS[0]: clipped,
                CLIPS[1]: dual_clipped,
                GAPS[0]: gap * (1 - stale),
                GAPS[1]: probability_gap * (1 - stale),
                STALE_GAP: gap * stale,
                STALE_SHARE: stale,
                IMPORTANCE[0]: importance,
                IMPORTANCE[1]: above_cap,
                REJECTED: rejected,
            }
            sums = torch.stack([figures[tag].float() for tag in WEIGHTED + PER_TOKEN]).sum(1)
        return losses.sum(), sums

    def _both_kls(
        self, teacher: Teacher, from_head: Tensor, logprobs: Tensor, columns: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each token's KL to the reference and to the teacher, of which the head gave one."""
        if not teacher.is_exact:
            return from_head, sampled_kl(logprobs - columns[TEACHER], teacher.loss)
        if not self.settings.kl_in_loss:
            return torch.zeros_like(from_head), from_head
        return sampled_kl(logprobs - columns["reference"], self.settings.kl.estimator), from_head

    def measured(self, metrics: dict[str, float]) -> dict[str, float]:
        """The figures that mean something under these settings. The rest are unknown, not 0."""
        unknown = set()
        if not self.settings.kl_in_loss:
            unknown |= {KL_LOSS, KL_PER_TOKEN}
        if self.settings.importance.level == "none":
            unknown |= {*IMPORTANCE}
        if not self.settings.rejection:
            unknown.add(REJECTED)
        if not self._teacher:
            unknown |= {TEACHER_LOSS, TEACHER_KL}
        if self.settings.distills:
            unknown |= {POLICY_LOSS, *CLIPS}
        if self.settings.supervised:
            metrics = metrics | {SUPERVISED_LOSS: metrics[POLICY_LOSS]}
            unknown |= {POLICY_LOSS, OLD_POLICY_KL, *CLIPS, *GAPS}
        return {tag: value for tag, value in metrics.items() if tag not in unknown}
