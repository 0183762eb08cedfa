"""Core attention for both back ends: RoPE from explicit positions, Ulysses, a packed kernel."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megarl.kernels.layers import rotate
from megarl.models.backend import Kernel
from megarl.models.spec import ModelSpec
from megarl.models.ulysses import Ulysses


@dataclass(frozen=True)
class Segments:
    """What attention needs of a pack. Megatron carries it to us as `packed_seq_params`."""

    bounds: Tensor
    lengths: list[int]  # on the host, so that no layer waits for the device
    keys: Tensor
    key_bounds: Tensor
    key_lengths: list[int]
    cos: Tensor
    sin: Tensor
    qkv_format: ClassVar[str] = "thd"


class Rotary:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        # In fp32, as the models were trained and as the engines compute them.
        exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
        frequencies = 1.0 / spec.rope.theta**exponents
        self._frequencies = (frequencies * torch.tensor(spec.rope.stretch(spec.head_dim))).to(
            device
        )
        self._amplitude = spec.rope.amplitude

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude


class _Repeat(torch.autograd.Function):
    """index_select, with the gradients of a shared prompt's copies added up in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, grad.float()).to(grad.dtype), None


class PackedAttention(torch.nn.Module):
    def __init__(self, config: Any, pg_collection: Any, kernel: Kernel, **_: Any) -> None:
        super().__init__()
        tp = config.tensor_model_parallel_size
        heads, kv_heads = config.num_attention_heads // tp, max(config.num_query_groups // tp, 1)
        self.ulysses, self.kernel = Ulysses(heads, kv_heads, pg_collection.cp), kernel
        if kernel == "Transformer Engine":
            from transformer_engine.pytorch import DotProductAttention

            self.fused = DotProductAttention(
                self.ulysses.heads,
                config.kv_channels,
                num_gqa_groups=self.ulysses.kv_heads,
                qkv_format="thd",
                attn_mask_type="padding_causal_bottom_right",
            )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None, packed_seq_params: Segments, **_: Any
    ) -> Tensor:
        """All are [tokens, heads, size]."""
        segments = packed_seq_params
        q, k = (rotate(x, segments.cos, segments.sin) for x in (q, k))
        q, k, v = self.ulysses.to_heads(q, k, v)
        if len(segments.keys) > len(k):
            k, v = (_Repeat.apply(x, segments.keys) for x in (k, v))
        # A strided v would keep the whole QKV projection alive until the backward pass.
        return self.ulysses.to_tokens(self._attend(q, k, v.contiguous(), segments))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, s: Segments) -> Tensor:
        """A segment's queries are the last of its keys."""
        longest = max(s.key_lengths)
        if self.kernel == "Transformer Engine":
            longest = 1 << max(longest - 1, 63).bit_length()  # each new value is a new cuDNN plan
            out = self.fused(
                *(q, k, v),
                cu_seqlens_q=s.bounds,
                cu_seqlens_kv=s.key_bounds,
                max_seqlen_q=longest,
                max_seqlen_kv=longest,
            )
            return out.view_as(q)
        if self.kernel == "FlashAttention (torch)":
            flash = torch.ops.aten._flash_attention_forward
            return flash(q, k, v, s.bounds, s.key_bounds, longest, longest, 0.0, True, False)[0]
        pieces = (
            x.transpose(0, 1)[None].split(lengths, 2)
            for x, lengths in ((q, s.lengths), (k, s.key_lengths), (v, s.key_lengths))
        )
        return torch.cat([_sdpa(*qkv) for qkv in zip(*pieces, strict=True)], 2)[0].transpose(0, 1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys, mask = q.shape[2], k.shape[2], None
    if queries < keys:
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
