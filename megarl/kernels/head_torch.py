"""The head's steps in plain torch: what CPU runs take, and the contract of head_triton.

With z the tempered logits of a row, its statistics are, in this order:
m = max z,  s = sum exp(z - m),  u = sum exp(z - m) (z - m),  and the target's z.
Targets are numbered from the weight's first row; one outside the shard counts as 0.
"""

import torch
from torch import Tensor


def forward(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[tuple[Tensor, torch.dtype] | None, Tensor]:
    """What `backward` needs of the logits, if `keep`, and the statistics [4, rows]."""
    z = (hidden.float() @ weight.float().T).div_(temperature)
    inside = (targets >= 0) & (targets < len(weight))
    picked = z.gather(1, (targets * inside).long()[:, None])[:, 0] * inside
    top = z.amax(1)
    shifted = z - top[:, None]
    exp = shifted.exp()
    stats = torch.stack([top, exp.sum(1), shifted.mul_(exp).sum(1), picked])
    return (z, hidden.dtype) if keep else None, stats


def merge(parts: Tensor) -> Tensor:
    """m, s and u of a whole row [3, rows] from those of its parts [parts, 3, rows]."""
    m, s, u = parts.unbind(1)
    top = m.amax(0)
    scale = (m - top).exp()
    return torch.stack([top, (scale * s).sum(0), (scale * (u + s * (m - top))).sum(0)])


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    """Log-prob, entropy, KL, and the KL's derivative by the log-prob [4, rows]."""
    m, s, u, picked = stats
    logprob = (picked - m) - s.log()
    kl = slope = torch.zeros_like(logprob)
    if reference is not None:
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


def backward(
    logits: tuple[Tensor, torch.dtype], targets: Tensor, stats: Tensor, slopes: Tensor
) -> Tensor:
    """The logits' gradient, in their place. `slopes`: the loss's, by log-prob and by entropy."""
    z, dtype = logits
    m, s, u, _ = stats[:, :, None]
    by_logprob, by_entropy = slopes[:, :, None]
    probability = z.sub_(m).exp().div_(s)
    gradient = z.sub_(u / s).mul_(-by_entropy).sub_(by_logprob).mul_(probability)
    inside = ((targets >= 0) & (targets < z.shape[1]))[:, None]
    return gradient.scatter_add_(1, (targets[:, None] * inside).long(), by_logprob * inside).to(
        dtype
    )
