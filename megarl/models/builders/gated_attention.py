"""Megatron's SelfAttention with its output gate."""

from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.builders.attention import build_attention
from megarl.models.builders.kit import Kit


class GatedSelfAttention(SelfAttention):
    """Corrects the gate for TP ranks that share a KV head."""

    def get_query_key_value_tensors(self, *args: Any, **options: Any) -> tuple[Tensor, ...]:
        """Megatron gives such a rank its own queries, but the gates of the whole group."""
        query, key, value, gates = super().get_query_key_value_tensors(*args, **options)
        shares = gates.split(query.shape[2], 2)
        return query, key, value, shares[self.pg_collection.tp.rank() % len(shares)]

    def _apply_output_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Megatron's would be compiled again for new pack lengths."""
        return x * gate.sigmoid().reshape(x.shape)


def build_gated_attention(
    block: GatedAttention, slots: TransformerLayerSubmodules, kit: Kit
) -> None:
    build_attention(block, slots, kit)
    slots.self_attention.module = GatedSelfAttention
