"""The teacher's term in the actor's loss."""

from torch import Tensor

from megarl.algorithms.losses import ppo
from megarl.config.algorithm import Algorithm
from megarl.config.teacher import Teacher


def sampled_kl(log_ratio: Tensor, estimator: str) -> Tensor:
    """Each token's estimate of the KL, from its log-prob less the other model's."""
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if estimator == "abs":
        return log_ratio.abs()
    reverse = (-log_ratio).clamp(-20, 20)
    return (reverse.expm1() - reverse).clamp(max=10)


def teacher_losses(
    kl: Tensor, logprobs: Tensor, old_logprobs: Tensor, teacher: Teacher, algorithm: Algorithm
) -> Tensor:
    """Each token's loss from its KL to the teacher, before `teacher.coef`."""
    if teacher.max_loss:
        kl = kl.clamp(-teacher.max_loss, teacher.max_loss)
    if teacher.placement == "loss":
        return kl
    clips = (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip)
    losses, _ = ppo(logprobs, old_logprobs, -kl.detach(), *clips)
    return losses
