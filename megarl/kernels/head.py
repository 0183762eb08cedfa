"""The output layer, softmax and loss as one operation that never holds the full logits.

Rows go through in chunks. A chunk's logits are computed once, together with their statistics.
The loss of a token depends on that token alone, so its gradient is known at once: the logits
turn into their own gradient in place, and two more products finish the backward pass.

A loss that couples tokens takes `score` first, and then `backward` with the slopes it found.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.kernels import head_torch
from megarl.kernels.chunks import chunk_rows
from megarl.kernels.head_torch import Factors
from megarl.kernels.matmul import add_product


class Scores(NamedTuple):
    """One fp32 value for each row. `kl` is 0 without a reference."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor


Reference = Tensor | Factors | None
"""The reference model's log-probs of the targets; for the exact KL, the factors of its logits."""

TokenLoss = Callable[[Scores, slice], Tensor]
"""The summed loss of the rows in the slice, from their scores."""


def _ops(hidden: Tensor, triton: bool | None) -> ModuleType:
    if hidden.is_cuda if triton is None else triton:
        from megarl.kernels import head_triton

        return head_triton
    return head_torch


@dataclass(frozen=True)
class Head:
    weight: Tensor  # this rank's vocabulary rows, without padding
    temperature: float = 1.0
    estimator: str = "k3"
    first_id: int = 0  # the token of the weight's first row
    group: dist.ProcessGroup | None = None  # the ranks that share the vocabulary
    chunk_rows: int | None = None  # None: by the size of the weight
    triton: bool | None = None  # None: on a GPU

    @torch.no_grad()
    def score(self, hidden: Tensor, targets: Tensor, reference: Reference = None) -> Scores:
        scores = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows in self._chunks(hidden, reference):
            scores[:, rows] = self._forward(hidden, targets, reference, rows, keep=False)[2][:3]
        return Scores(*scores)

    @torch.no_grad()
    def backward(
        self,
        hidden: Tensor,
        targets: Tensor,
        loss: TokenLoss,
        weight_grad: Tensor,
        reference: Reference = None,
    ) -> Tensor:
        """Adds the weight's gradient of `loss` to the fp32 `weight_grad`; returns `hidden`'s.

        On a vocabulary shard the result is this rank's term, to be summed over the group.
        """
        hidden_grad = torch.empty_like(hidden)
        for rows in self._chunks(hidden, reference):
            kept, stats, values = self._forward(hidden, targets, reference, rows, keep=True)
            with torch.enable_grad():
                scores = Scores(*(x.detach().requires_grad_() for x in values[:3]))
                by = Scores(
                    *torch.autograd.grad(loss(scores, rows), scores, materialize_grads=True)
                )
            slopes = torch.stack([by.logprobs.addcmul(by.kl, values[3]), by.entropy, by.kl])
            gradient, factor = _ops(hidden, self.triton).backward(
                kept, stats, slopes / self.temperature
            )
            torch.mm(gradient, self.weight, out=hidden_grad[rows]).mul_(factor)
            add_product(weight_grad, gradient.T, hidden[rows].clone().mul_(factor))
            del kept, gradient  # before the next chunk's are allocated
        return hidden_grad

    def _forward(
        self, hidden: Tensor, targets: Tensor, reference: Reference, rows: slice, keep: bool
    ) -> tuple[Any, Tensor, Tensor]:
        """What backward needs of a chunk's logits, their statistics, and `finish`'s values."""
        ops, other, logprobs = _ops(hidden, self.triton), None, None
        if isinstance(reference, Factors):
            other = Factors(reference.hidden[rows], reference.weight)
        elif reference is not None:
            logprobs = reference[rows]
        own, local = Factors(hidden[rows], self.weight), targets[rows] - self.first_id
        kept, stats = ops.forward(own, other, local, self.temperature, keep)
        if self.group is not None and self.group.size() > 1:
            shards = stats.new_empty(self.group.size(), *stats.shape)
            dist.all_gather_into_tensor(shards.flatten(0, 1), stats, group=self.group)
            stats = torch.cat([shards[:, :1].sum(0), ops.merge(shards[:, 1:])])
        return kept, stats, ops.finish(stats, logprobs, self.estimator)

    def _chunks(self, hidden: Tensor, reference: Reference) -> Iterator[slice]:
        size = self.chunk_rows or chunk_rows(len(self.weight), hidden.is_cuda)
        if isinstance(reference, Factors):  # two numbers are kept of each logit
            size = -(-size // 2)
        return (slice(start, start + size) for start in range(0, len(hidden), size))
