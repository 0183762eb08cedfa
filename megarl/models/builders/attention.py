"""Megatron's SelfAttention, around our packed core."""

from functools import partial
from typing import Any

from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from megarl.kernels.layers import split_and_rotate
from megarl.models.attention import PackedAttention, Segments
from megarl.models.blocks.attention import Attention, Sinks
from megarl.models.builders.kit import Kit, bound
from megarl.models.sinks import SinkAttention


class PackedSelfAttention(SelfAttention):
    """Where only RoPE follows the projection, one pass splits and rotates its heads."""

    def forward(
        self, hidden: Tensor, packed_seq_params: Segments, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        segments = packed_seq_params
        block = self.core_attention.block
        turns_whole_heads = block.rope == "main" and 2 * segments.cos.shape[1] == block.head_dim
        shares_kv_heads = block.kv_heads < self.world_size
        if not turns_whole_heads or shares_kv_heads or self.q_layernorm is not None:
            return super().forward(hidden, packed_seq_params=segments, **options)
        qkv, _bias = self.linear_qkv(hidden)
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, block.head_dim)
        heads = split_and_rotate(qkv, segments.cos, segments.sin)
        output = self.core_attention(*heads, None, segments, is_rotated=True)
        return self.linear_proj(output.reshape(len(qkv), 1, -1))


def build_attention(block: Attention, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.input_layernorm, linear_qkv = kit.fuse(slots.input_layernorm)
    linear_proj = kit.row_linear
    if block.output_bias:  # Megatron's own switch would give the MLP biases too
        linear_proj = bound(linear_proj, bias=True)
    core = partial(PackedAttention, block=block, kernel=kit.attention_kernel)
    slots.self_attention = ModuleSpec(
        PackedSelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=linear_qkv, core_attention=core, linear_proj=linear_proj
        ),
    )


def build_sinks(block: Sinks, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    attention = slots.self_attention.submodules
    attention.core_attention = partial(SinkAttention, **attention.core_attention.keywords)
