"""Megatron's SelfAttention, around our packed core."""

from functools import partial

from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megarl.models.attention import PackedAttention
from megarl.models.blocks.attention import Attention, Sinks
from megarl.models.builders.kit import Kit, bound
from megarl.models.sinks import SinkAttention


def build_attention(block: Attention, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.input_layernorm, linear_qkv = kit.fuse(slots.input_layernorm)
    linear_proj = kit.row_linear
    if block.output_bias:  # Megatron's own switch would give the MLP biases too
        linear_proj = bound(linear_proj, bias=True)
    core = partial(PackedAttention, block=block, kernel=kit.attention_kernel)
    slots.self_attention = ModuleSpec(
        SelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=linear_qkv, core_attention=core, linear_proj=linear_proj
        ),
    )


def build_sinks(block: Sinks, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    attention = slots.self_attention.submodules
    attention.core_attention = partial(SinkAttention, **attention.core_attention.keywords)
