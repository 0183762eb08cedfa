"""The back end's norm, in each of its places."""

from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megarl.models.blocks.norms import HeadNorms, InputNorm
from megarl.models.builders.kit import Kit


def build_input_norm(block: InputNorm, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    setattr(slots, block.module, kit.norm)


def build_head_norms(block: HeadNorms, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    attention = slots.self_attention.submodules
    attention.q_layernorm = kit.norm
    attention.k_layernorm = kit.norm
