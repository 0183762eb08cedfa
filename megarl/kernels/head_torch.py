"""The head's steps in plain torch: they run on the CPU, and define what head_triton must return.

With z the tempered logits of a row, its statistics are the target's z, and then the triple
m = max z,  s = sum exp(z - m),  u = sum exp(z - m) (z - m).
The exact KL, with y the reference's logits, adds two triples that merge by the same rule:
m, s and  sum exp(z - m) (y - m);  and the m, s and u of y.
For the forward KL, z and y change places in the first of the two.
Targets are numbered from the weight's first row; one outside the shard counts as 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

PLAIN_STATS = 4  # statistics of a row without the exact KL
FORWARD_KL = "forward_kl"  # the estimator that gives KL(other ‖ own) in place of KL(own ‖ other)


class Factors(NamedTuple):
    """Logits before their product is taken: hidden @ weight.T."""

    hidden: Tensor
    weight: Tensor


class Other(NamedTuple):
    """The other side of an exact KL: a reference, or a teacher, whose width may differ."""

    factors: Factors
    temperature: float
    forward_kl: bool


class Kept(NamedTuple):
    """What `backward` needs of a chunk's logits."""

    z: Tensor
    y: Tensor | None
    targets: Tensor
    dtype: torch.dtype
    forward_kl: bool


def forward(
    own: Factors, other: Other | None, targets: Tensor, temperature: float, keep: bool
) -> tuple[Kept | None, Tensor]:
    """Returns what `backward` needs, if `keep`, and the statistics [4 or 10, rows]."""
    z = _logits(own, temperature)
    in_shard = (targets >= 0) & (targets < len(own.weight))
    columns = (targets * in_shard).long()[:, None]
    target_logits = z.gather(1, columns)[:, 0] * in_shard
    stats = [target_logits, *_triple(z, z)]
    y = None
    forward_kl = other is not None and other.forward_kl
    if other:
        y = _logits(other.factors, other.temperature)
        stats += _triple(y, z) if forward_kl else _triple(z, y)
        stats += _triple(y, y)
    kept = Kept(z, y, targets, own.hidden.dtype, forward_kl) if keep else None
    return kept, torch.stack(stats)


def _logits(factors: Factors, temperature: float) -> Tensor:
    return (factors.hidden.float() @ factors.weight.float().T).div_(temperature)


def _triple(z: Tensor, y: Tensor) -> list[Tensor]:
    """Each row's m, s and sum exp(z - m) (y - m)."""
    m = z.amax(1, keepdim=True)
    exp = (z - m).exp_()
    return [m[:, 0], exp.sum(1), (y - m).mul_(exp).sum(1)]


def merge(parts: Tensor) -> Tensor:
    """The triples of whole rows [3 n, rows] from those of their parts [parts, 3 n, rows]."""
    m, s, u = parts.unflatten(1, (-1, 3)).unbind(2)
    top = m.amax(0)
    scale = (m - top).exp()
    whole = [top, (scale * s).sum(0), (scale * (u + s * (m - top))).sum(0)]
    return torch.stack(whole, 1).flatten(0, 1)


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    """Log-prob, entropy, KL, and the KL's derivative by the log-prob [4, rows]."""
    target_logits, m, s, u = stats[:PLAIN_STATS]
    logprob = (target_logits - m) - s.log()
    entropy = s.log() - u / s
    kl = torch.zeros_like(logprob)
    slope = torch.zeros_like(logprob)
    if len(stats) > PLAIN_STATS and estimator == FORWARD_KL:
        _, _, cross_u, other_m, other_s, other_u = stats[PLAIN_STATS:]
        kl = (other_u - cross_u) / other_s + (m - other_m) + (s / other_s).log()
    elif len(stats) > PLAIN_STATS:
        _, _, cross_u, reference_m, reference_s, _ = stats[PLAIN_STATS:]
        kl = (u - cross_u) / s + (reference_m - m) + (reference_s / s).log()
    elif reference is not None:
        kl, slope = _sampled_kl(logprob - reference, estimator)
    return torch.stack([logprob, entropy, kl, slope])


def _sampled_kl(log_ratio: Tensor, estimator: str) -> tuple[Tensor, Tensor]:
    """A KL estimate from the target's log-ratio to the reference, and its derivative by that."""
    if estimator == "k1":
        return log_ratio, torch.ones_like(log_ratio)
    if estimator == "k2":
        return log_ratio * log_ratio / 2, log_ratio
    x = (-log_ratio).clamp(-20, 20)
    unclamped = x.expm1() - x
    return unclamped.clamp(max=10), torch.where(unclamped > 10, 0, -x.expm1())


def backward(kept: Kept, stats: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits' gradient, in their place, and a factor [rows, 1] that it still lacks.

    `slopes` are the loss's derivatives by the log-prob, the entropy and the exact KL.
    """
    z, y, targets, dtype, forward_kl = kept
    m, s, u = stats[1:PLAIN_STATS, :, None]
    by_logprob, by_entropy, by_kl = slopes[:, :, None]
    by_each = (z - m).sub_(u / s).mul_(-by_entropy).sub_(by_logprob)
    if forward_kl:
        by_each += by_kl
    elif y is not None:
        _, _, cross_u, *_ = stats[PLAIN_STATS:, :, None]
        by_each += (z - y).sub_((u - cross_u) / s).mul_(by_kl)
    gradient = z.sub_(m).exp_().div_(s).mul_(by_each)
    if y is not None and forward_kl:
        *_, other_m, other_s, _ = stats[:, :, None]
        gradient -= y.sub_(other_m).exp_().mul_(by_kl / other_s)
    in_shard = ((targets >= 0) & (targets < z.shape[1]))[:, None]
    gradient.scatter_add_(1, (targets[:, None] * in_shard).long(), by_logprob * in_shard)
    return gradient.to(dtype), torch.ones_like(m)
