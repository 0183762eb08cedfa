"""Causal self-attention."""

import math
from dataclasses import dataclass
from typing import Literal

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, Cache, PassSettings, Traffic
from megarl.models.entry import Entry, interleaved, replicated, split
from megarl.models.heads import head_shares, local_heads


@dataclass(frozen=True)
class Attention(Block):
    """Grouped-query attention with RoPE, from its input projections to its output projection."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    scale: float | None  # of the scores. None: 1 / sqrt(head_dim)
    window: int | None  # the tokens that a query sees, its own included. None: all before it
    rope: Literal["main", "sliding", "none"] = "main"  # which of the spec's turns queries and keys
    joined: bool = False  # the files have one tensor for queries, keys and values

    def entries(self, layout: Layout) -> list[Entry]:
        tp = layout.tp
        output_shape = (self.hidden, self.heads * self.head_dim)
        output = "self_attention.linear_proj"
        entries = [
            self._qkv("weight", (self.hidden,), tp),
            split(f"{output}.weight", "self_attn.o_proj.weight", output_shape, 1, tp),
        ]
        if self.qkv_bias:
            entries.append(self._qkv("bias", (), tp))
        if self.output_bias:
            entries.append(replicated(f"{output}.bias", "self_attn.o_proj.bias", (self.hidden,)))
        return entries

    def _qkv(self, kind: str, columns: tuple[int, ...], tp: int) -> Entry:
        """Megatron keeps each KV head beside its queries."""
        shapes = {
            f"self_attn.q_proj.{kind}": (self.heads * self.head_dim, *columns),
            f"self_attn.k_proj.{kind}": (self.kv_heads * self.head_dim, *columns),
            f"self_attn.v_proj.{kind}": (self.kv_heads * self.head_dim, *columns),
        }
        entry = interleaved(f"self_attention.linear_qkv.{kind}", shapes, self.kv_heads, tp)
        return entry.joined(f"self_attn.qkv_proj.{kind}") if self.joined else entry

    def flops(self, tokens: int) -> float:
        return super().flops(tokens) + self._score_flops(tokens)

    def _score_flops(self, tokens: int) -> float:
        """Two products over the causal triangle, less its corner beyond the window."""
        beyond = max(tokens - self.window, 0) if self.window else 0
        return 2 * self.heads * self.head_dim * (tokens**2 - beyond**2)

    def idle_flops(self, tokens: int, layout: Layout) -> float:
        heads = self.heads // layout.tp
        most = math.ceil(heads / layout.cp)
        return (most * layout.cp / heads - 1) * self._score_flops(tokens)

    def activations(self, settings: PassSettings) -> Activations:
        cp = settings.layout.cp
        heads, kv_heads = local_heads(self.heads, self.kv_heads, settings.layout.tp)
        shares = head_shares(heads, kv_heads, cp)
        most = max(len(share.queries) + share.kernel_kv_heads for share in shares)
        # The kernel keeps q, k, v, its output and a float32 log-sum-exp for each head.
        kept = settings.stream(self.hidden) + 2 * cp * most * self.head_dim + 2 * heads
        if cp > 1:  # the output projection keeps the output again, after Ulysses
            kept += heads * self.head_dim
        if not settings.float32:
            return Activations(kept)
        # In float32 no fused kernel takes grouped queries, and torch's plain one keeps every score.
        scores = cp * max(len(share.queries) for share in shares) * settings.longest
        return Activations(kept + scores, forward_peak=2 * scores, backward_peak=2 * scores)

    def traffic(self, layout: Layout) -> Traffic:
        heads, kv_heads = local_heads(self.heads, self.kv_heads, layout.tp)
        return Traffic(tp=2 * self.hidden, cp=2 * (heads + kv_heads) * self.head_dim)

    def cache(self, engine_tp: int) -> Cache:
        _, kv_heads = local_heads(self.heads, self.kv_heads, engine_tp)
        return Cache(2 * kv_heads * self.head_dim, self.window)

    def split_problem(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"can't split this model's {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"can neither split nor copy this model's {self.kv_heads} KV heads evenly"
        return None

    def layout_problem(self, layout: Layout) -> str | None:
        tp = layout.tp
        if (self.heads + 2 * self.kv_heads) * self.head_dim % tp:
            return f"parallel.tp={tp} can't split this model's QKV projection evenly."
        if layout.cp > self.heads // tp:
            return (
                f"parallel.cp={layout.cp} needs an attention head for each rank, "
                f"and at parallel.tp={tp} there are {self.heads // tp}."
            )
        return None


@dataclass(frozen=True)
class Sinks(Block):
    """A learned logit in each head's softmax, which has no value. It follows its Attention."""

    heads: int

    def entries(self, layout: Layout) -> list[Entry]:
        parameter = "self_attention.core_attention.sinks"
        return [split(parameter, "self_attn.sinks", (self.heads,), 0, layout.tp)]
