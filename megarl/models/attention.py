"""Core attention for both back ends: RoPE from explicit positions, Ulysses, a packed kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megarl.kernels.layers import rotate
from megarl.models.backend import Kernel, kernel_for
from megarl.models.blocks.attention import Attention
from megarl.models.builders.tower import ImageRows
from megarl.models.heads import local_heads
from megarl.models.recurrence import Recurrence
from megarl.models.router import Routing
from megarl.models.ulysses import Ulysses

if TYPE_CHECKING:
    from megarl.kernels.attention_triton import Spans


@dataclass(frozen=True)
class Segments:
    """What the layers need of a pack. Megatron carries it to us as `packed_seq_params`."""

    bounds: Tensor
    lengths: list[int]  # on the host, so that no layer waits for the device
    keys: Tensor
    key_bounds: Tensor
    key_lengths: list[int]
    cos: Tensor
    sin: Tensor
    routing: Routing | None = None  # for a model with experts
    recurrence: Recurrence | None = None  # for a model with delta nets
    sliding_cos_sin: tuple[Tensor, Tensor] | None = None  # where sliding layers have their own RoPE
    images: ImageRows | None = None  # in the first chunk
    qkv_format: ClassVar[str] = "thd"

    @cached_property
    def spans(self) -> "Spans":
        """How the Triton kernel divides them."""
        from megarl.kernels.attention_triton import Spans

        return Spans(self.lengths, self.key_lengths, self.keys.device)


class _Repeat(torch.autograd.Function):
    """index_select, with the gradients of a shared prompt's copies added up in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, grad.float()).to(grad.dtype), None


class PackedAttention(torch.nn.Module):
    """The core of an Attention block, between Megatron's projections."""

    has_sinks = False

    def __init__(
        self, config: Any, pg_collection: Any, block: Attention, kernel: Kernel, **_: Any
    ) -> None:
        super().__init__()
        tp = config.tensor_model_parallel_size
        heads, kv_heads = local_heads(block.heads, block.kv_heads, tp)
        self.ulysses = Ulysses(heads, kv_heads, pg_collection.cp)
        self.block = block
        self.kernel = kernel_for(kernel, block.head_dim, block.window, self.has_sinks)
        if self.kernel == "Transformer Engine":
            from transformer_engine.pytorch import DotProductAttention

            self.fused = DotProductAttention(
                self.ulysses.heads,
                block.head_dim,
                num_gqa_groups=self.ulysses.kv_heads,
                qkv_format="thd",
                attn_mask_type="padding_causal_bottom_right",
                softmax_scale=block.scale,
            )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: None,
        packed_seq_params: Segments,
        is_rotated: bool = False,
        **_: Any,
    ) -> Tensor:
        """Attends within each segment. q, k, v and the result are [tokens, heads, size]."""
        segments = packed_seq_params
        if not is_rotated:
            q = self._rotate(q, segments)
            k = self._rotate(k, segments)
        q, k, v = self.ulysses.to_heads(q, k, v)
        return self.ulysses.to_tokens(self._attend(q, k, v, segments))

    def _rotate(self, x: Tensor, segments: Segments) -> Tensor:
        if self.block.rope == "none":
            return x.contiguous()
        if self.block.rope == "sliding":
            assert segments.sliding_cos_sin is not None
            return rotate(x, *segments.sliding_cos_sin)
        return rotate(x, segments.cos, segments.sin)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        """A segment's queries are the last of its keys, so masks align at the bottom right."""
        if self.kernel == "Triton":
            return self._triton(q, k, v, segments)
        if len(segments.keys) > len(k):
            k = _Repeat.apply(k, segments.keys)
            v = _Repeat.apply(v, segments.keys)
        # A strided v would keep the whole QKV projection alive until the backward pass.
        v = v.contiguous()
        if self.kernel == "Transformer Engine":
            return self._transformer_engine(q, k, v, segments)
        if self.kernel == "FlashAttention (torch)":
            return self._flash(q, k, v, segments)
        queries = q.transpose(0, 1)[None].split(segments.lengths, 2)
        keys = k.transpose(0, 1)[None].split(segments.key_lengths, 2)
        values = v.transpose(0, 1)[None].split(segments.key_lengths, 2)
        outputs = [self._sdpa(*qkv) for qkv in zip(queries, keys, values, strict=True)]
        return torch.cat(outputs, 2)[0].transpose(0, 1)

    def _lookback(self, longest: int) -> int | None:
        """The earlier keys that a query sees. None for all, which keeps the plain causal kernel."""
        window = self.block.window
        if window is None or window >= longest:
            return None
        return window - 1

    def _triton(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        from megarl.kernels.attention_triton import Attend

        scale = self.block.scale or self.block.head_dim**-0.5
        return Attend.apply(q, k, v, segments.keys, segments.spans, scale)

    def _transformer_engine(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        longest = max(segments.key_lengths)
        padded = 1 << max(longest - 1, 63).bit_length()  # each new value is a new cuDNN plan
        output = self.fused(
            q,
            k,
            v,
            cu_seqlens_q=segments.bounds,
            cu_seqlens_kv=segments.key_bounds,
            max_seqlen_q=padded,
            max_seqlen_kv=padded,
        )
        return output.view_as(q)

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        output, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, return_debug_mask=False, **self._flash_settings(segments)
        )
        return output

    def _flash_settings(self, segments: Segments) -> dict[str, Any]:
        """The arguments that torch's kernel takes in both directions."""
        longest = max(segments.key_lengths)
        lookback = self._lookback(longest)
        return {
            "cum_seq_q": segments.bounds,
            "cum_seq_k": segments.key_bounds,
            "max_q": longest,
            "max_k": longest,
            "dropout_p": 0.0,
            "is_causal": True,
            "scale": self.block.scale,
            "window_size_left": lookback,
            "window_size_right": None if lookback is None else 0,
        }

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One segment, as [1, heads, tokens, size]."""
        queries = q.shape[2]
        keys = k.shape[2]
        lookback = self._lookback(keys)
        mask = None
        if queries < keys or lookback is not None:
            mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            if lookback is not None:
                mask = mask.triu(keys - queries - lookback)
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.block.scale, enable_gqa=True
        )
