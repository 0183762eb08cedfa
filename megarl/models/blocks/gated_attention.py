"""Attention whose output passes a gate."""

from dataclasses import dataclass

from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Activations, PassSettings
from megarl.models.entry import Entry, Run


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's output is multiplied by the sigmoid of a gate, which `q_proj` also gives."""

    def _qkv(self, kind: str, columns: tuple[int, ...], tp: int) -> Entry:
        """The files have each head's query, then its gate. Megatron has a group's queries first."""
        q, k, v = (f"self_attn.{part}_proj.{kind}" for part in "qkv")
        size = self.head_dim
        group = self.heads // self.kv_heads
        runs = []
        for kv_head in range(self.kv_heads):
            heads = range(kv_head * group, (kv_head + 1) * group)
            runs += [Run(q, 2 * head * size, size) for head in heads]
            runs += [Run(q, (2 * head + 1) * size, size) for head in heads]
            runs += [Run(name, kv_head * size, size) for name in (k, v)]
        rows = {q: 2 * self.heads * size, k: self.kv_heads * size, v: self.kv_heads * size}
        shapes = {name: (count, *columns) for name, count in rows.items()}
        return Entry(f"self_attention.linear_qkv.{kind}", shapes, runs, 0, sum(rows.values()) // tp)

    def activations(self, settings: PassSettings) -> Activations:
        plain = super().activations(settings)
        gates = self.heads // settings.layout.tp * self.head_dim
        return plain._replace(kept=plain.kept + 3 * gates)  # the gate, its sigmoid, the product
