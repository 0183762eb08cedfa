"""Attention with sinks: each head's softmax has one more logit, which has no value."""

from typing import Any

import torch
from torch import Tensor

from megarl.models.attention import PackedAttention, Segments
from megarl.models.backend import Kernel
from megarl.models.blocks.attention import Attention


class SinkAttention(PackedAttention):
    """Its sinks correct the results of torch's kernels."""

    has_sinks = True

    def __init__(
        self, config: Any, pg_collection: Any, block: Attention, kernel: Kernel, **_: Any
    ) -> None:
        super().__init__(config, pg_collection, block, kernel)
        heads = block.heads // config.tensor_model_parallel_size
        device = torch.cuda.current_device()
        self.sinks = torch.nn.Parameter(
            torch.empty(heads, dtype=config.params_dtype, device=device)
        )

    def _own_sinks(self) -> Tensor:
        """Those of the heads that this CP rank attends for, as a column."""
        heads = self.ulysses.own_heads
        return self.sinks[heads.start : heads.stop, None].float()

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        return FlashWithSinks.apply(q, k, v, self._own_sinks(), self._flash_settings(segments))

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, heads, queries, size = q.shape
        keys = k.shape[2]
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        is_seen = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        if self.block.window:
            is_seen = is_seen.triu(keys - queries - self.block.window + 1)
        scores = (q @ k.mT).float() * (self.block.scale or size**-0.5)
        scores = scores.masked_fill(~is_seen, -torch.inf)
        sinks = self._own_sinks()[None, :, None].expand(-1, -1, queries, -1)
        probabilities = torch.cat([scores, sinks], 3).softmax(3)
        return probabilities[..., :keys].to(v.dtype) @ v


class FlashWithSinks(torch.autograd.Function):
    """torch's packed FlashAttention, corrected for the sinks.

    Its backward kernel knows the softmax only by the output and the log-sum-exp. Given those of
    the softmax with the sinks, it computes that one's gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        """`sinks` is [heads, 1], and the kernel's log-sum-exp is [heads, tokens]."""
        output, of_keys, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, return_debug_mask=False, **settings
        )
        logsumexp = torch.logaddexp(of_keys, sinks)
        output.mul_((of_keys - logsumexp).exp().T[..., None])
        ctx.save_for_backward(q, k, v, output, logsumexp, sinks)
        ctx.settings = settings | {"rng_state": rng_state, "unused": unused}
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, logsumexp, sinks = ctx.saved_tensors
        by_q, by_k, by_v = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), q, k, v, output, logsumexp, **ctx.settings
        )
        by_logsumexp = -(grad.float() * output).sum(2).T
        by_sinks = ((sinks - logsumexp).exp() * by_logsumexp).sum(1, keepdim=True)
        return by_q, by_k, by_v, by_sinks, None
