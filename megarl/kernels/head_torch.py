"""The head's steps in plain torch: what CPU runs take, and the contract of head_triton.

With z the tempered logits of a row, its statistics are the target's z, and then the triple
m = max z,  s = sum exp(z - m),  u = sum exp(z - m) (z - m).
The exact KL, with y the reference's logits, adds two triples that merge by the same rule:
m, s and  sum exp(z - m) (y - m);  and the m, s and u of y.
Targets are numbered from the weight's first row; one outside the shard counts as 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """Logits before their product is taken: hidden @ weight.T."""

    hidden: Tensor
    weight: Tensor


class Kept(NamedTuple):
    z: Tensor
    y: Tensor | None
    targets: Tensor
    dtype: torch.dtype


def forward(
    own: Factors, other: Factors | None, targets: Tensor, temperature: float, keep: bool
) -> tuple[Kept | None, Tensor]:
    """What `backward` needs of the logits, if `keep`, and the statistics [4 or 10, rows]."""

    def logits(factors: Factors) -> Tensor:
        return (factors.hidden.float() @ factors.weight.float().T).div_(temperature)

    def triple(z: Tensor, y: Tensor) -> list[Tensor]:
        top = z.amax(1, keepdim=True)
        exp = (z - top).exp_()
        return [top[:, 0], exp.sum(1), (y - top).mul_(exp).sum(1)]

    z, y = logits(own), None
    inside = (targets >= 0) & (targets < len(own.weight))
    stats = [z.gather(1, (targets * inside).long()[:, None])[:, 0] * inside, *triple(z, z)]
    if other:
        y = logits(other)
        stats += triple(z, y) + triple(y, y)
    return Kept(z, y, targets, own.hidden.dtype) if keep else None, torch.stack(stats)


def merge(parts: Tensor) -> Tensor:
    """The triples of whole rows [3 n, rows] from those of their parts [parts, 3 n, rows]."""
    m, s, u = parts.unflatten(1, (-1, 3)).unbind(2)
    top = m.amax(0)
    scale = (m - top).exp()
    whole = [top, (scale * s).sum(0), (scale * (u + s * (m - top))).sum(0)]
    return torch.stack(whole, 1).flatten(0, 1)


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    """Log-prob, entropy, KL, and the KL's derivative by the log-prob [4, rows]."""
    picked, m, s, u = stats[:4]
    logprob = (picked - m) - s.log()
    kl = slope = torch.zeros_like(logprob)
    if len(stats) > 4:
        kl = (u - stats[6]) / s + (stats[7] - m) + (stats[8] / s).log()
    elif reference is not None:
        d = logprob - reference
        if estimator == "k1":
            kl, slope = d, torch.ones_like(d)
        elif estimator == "k2":
            kl, slope = d * d / 2, d
        else:
            x = (-d).clamp(-20, 20)
            raw = x.expm1() - x
            kl, slope = raw.clamp(max=10), torch.where(raw > 10, 0, -x.expm1())
    return torch.stack([logprob, s.log() - u / s, kl, slope])


def backward(kept: Kept, stats: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits' gradient, in their place, and a factor [rows, 1] that it still lacks.

    `slopes` are the loss's by log-prob, by entropy and by the exact KL.
    """
    z, y, targets, dtype = kept
    m, s, u = stats[1:4, :, None]
    by_logprob, by_entropy, by_kl = slopes[:, :, None]
    by_each = (z - m).sub_(u / s).mul_(-by_entropy).sub_(by_logprob)
    if y is not None:
        by_each += (z - y).sub_((u - stats[6, :, None]) / s).mul_(by_kl)
    gradient = z.sub_(m).exp_().div_(s).mul_(by_each)
    inside = ((targets >= 0) & (targets < z.shape[1]))[:, None]
    gradient.scatter_add_(1, (targets[:, None] * inside).long(), by_logprob * inside)
    return gradient.to(dtype), torch.ones_like(m)
