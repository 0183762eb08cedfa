"""The output layer, softmax and loss as one operation that never holds the full logits.

Rows go through in chunks. A chunk's logits are computed once, together with their statistics.
The loss of a token depends on that token alone, so its gradient is known at once: the logits
turn into their own gradient in place, and two more products finish the backward pass.

A loss that couples tokens takes `score` first, and then `backward` with the slopes it found.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.kernels import head_torch
from megarl.kernels.chunks import chunk_rows
from megarl.kernels.head_torch import FORWARD_KL, Factors, Other
from megarl.kernels.matmul import add_product


class Scores(NamedTuple):
    """One fp32 value for each row. `kl` is 0 without a reference."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor


Reference = Tensor | Factors | None
"""The reference model's log-probs of the targets; for the exact KL, the factors of its logits.

Those may be of any width, and have the same vocabulary rows as the head.
"""

TokenLoss = Callable[[Scores, slice], Tensor]
"""The summed loss of the rows in the slice, from their scores."""


class _Chunk(NamedTuple):
    """The results of the forward pass over some rows."""

    kept: Any  # what `backward` needs of the logits
    stats: Tensor  # over the whole vocabulary
    scores: Tensor  # [3, rows], in the order of `Scores`
    kl_slope: Tensor  # the KL estimate's derivative by the log-prob


@dataclass(frozen=True)
class Head:
    """The output layer of a model, or one rank's share of its vocabulary."""

    weight: Tensor  # this rank's vocabulary rows, without padding
    temperature: float = 1.0
    estimator: str = "k3"
    first_id: int = 0  # the token of the weight's first row
    group: dist.ProcessGroup | None = None  # the ranks that share the vocabulary
    chunk_rows: int | None = None  # None: by the size of the weight
    triton: bool | None = None  # None: on a GPU
    reference_temperature: float | None = None  # of the reference's factors. None: the head's own

    @torch.no_grad()
    def score(self, hidden: Tensor, targets: Tensor, reference: Reference = None) -> Scores:
        """Scores each row's target, with no gradient."""
        scores = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows in self._chunks(hidden, reference):
            scores[:, rows] = self._forward(hidden, targets, reference, rows, keep=False).scores
        return Scores(*scores)

    @torch.no_grad()
    def backward(
        self,
        hidden: Tensor,
        targets: Tensor,
        loss: TokenLoss,
        weight_grad: Tensor | None,
        reference: Reference = None,
    ) -> Tensor:
        """Adds the weight's gradient of `loss` to the fp32 `weight_grad`; returns `hidden`'s.

        A frozen weight has no `weight_grad`, and its product is skipped.
        On a vocabulary shard the result is this rank's term, to be summed over the group.
        """
        hidden_grad = torch.empty_like(hidden)
        for rows in self._chunks(hidden, reference):
            chunk = self._forward(hidden, targets, reference, rows, keep=True)
            slopes = _loss_slopes(loss, chunk, rows) / self.temperature
            gradient, factor = self._ops(hidden).backward(chunk.kept, chunk.stats, slopes)
            torch.mm(gradient, self.weight, out=hidden_grad[rows]).mul_(factor)
            if weight_grad is not None:
                add_product(weight_grad, gradient.T, hidden[rows].clone().mul_(factor))
            del chunk, gradient  # before the next chunk's logits are allocated
        return hidden_grad

    def _forward(
        self, hidden: Tensor, targets: Tensor, reference: Reference, rows: slice, keep: bool
    ) -> _Chunk:
        ops = self._ops(hidden)
        other = None
        reference_logprobs = None
        if isinstance(reference, Factors):
            other = Other(
                Factors(reference.hidden[rows], reference.weight),
                self.reference_temperature or self.temperature,
                forward_kl=self.estimator == FORWARD_KL,
            )
        elif reference is not None:
            reference_logprobs = reference[rows]
        factors = Factors(hidden[rows], self.weight)
        local_targets = targets[rows] - self.first_id
        kept, stats = ops.forward(factors, other, local_targets, self.temperature, keep)
        if self.group is not None and self.group.size() > 1:
            shards = stats.new_empty(self.group.size(), *stats.shape)
            dist.all_gather_into_tensor(shards.flatten(0, 1), stats, group=self.group)
            target_logits = shards[:, :1].sum(0)  # 0 on all shards but one
            stats = torch.cat([target_logits, ops.merge(shards[:, 1:])])
        values = ops.finish(stats, reference_logprobs, self.estimator)
        return _Chunk(kept, stats, scores=values[:3], kl_slope=values[3])

    def _ops(self, hidden: Tensor) -> ModuleType:
        """The module that implements the head's steps."""
        use_triton = hidden.is_cuda if self.triton is None else self.triton
        if use_triton:
            from megarl.kernels import head_triton

            return head_triton
        return head_torch

    def _chunks(self, hidden: Tensor, reference: Reference) -> Iterator[slice]:
        size = self.chunk_rows or chunk_rows(len(self.weight), hidden.is_cuda)
        if isinstance(reference, Factors):  # two numbers are kept of each logit
            size = math.ceil(size / 2)
        return (slice(start, start + size) for start in range(0, len(hidden), size))


def _loss_slopes(loss: TokenLoss, chunk: _Chunk, rows: slice) -> Tensor:
    """The loss's derivatives by each row's log-prob, entropy and KL, as [3, rows]."""
    with torch.enable_grad():
        scores = Scores(*(score.detach().requires_grad_() for score in chunk.scores))
        slopes = Scores(*torch.autograd.grad(loss(scores, rows), scores, materialize_grads=True))
    # A sampled KL estimate is itself a function of the log-prob.
    by_logprob = slopes.logprobs.addcmul(slopes.kl, chunk.kl_slope)
    return torch.stack([by_logprob, slopes.entropy, slopes.kl])
