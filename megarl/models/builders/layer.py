"""A layer's blocks as Megatron's TransformerLayer."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)

from megarl.models.blocks.attention import Attention, Sinks
from megarl.models.blocks.block import Block, Layer
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.experts import ClampedExperts, Experts
from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.mlp import MLP
from megarl.models.blocks.norms import HeadNorms, InputNorm, ProjectionNorms
from megarl.models.blocks.residual import NormedResidual, Residual
from megarl.models.builders.attention import build_attention, build_sinks
from megarl.models.builders.delta_net import build_delta_net
from megarl.models.builders.experts import ExpertLayer, build_experts
from megarl.models.builders.gated_attention import build_gated_attention
from megarl.models.builders.kit import Kit
from megarl.models.builders.latent_attention import build_latent_attention
from megarl.models.builders.mlp import build_mlp
from megarl.models.builders.norms import build_head_norms, build_input_norm, build_projection_norms
from megarl.models.builders.plain_layer import is_plain, plain_layer
from megarl.models.builders.residual import build_normed_residual, build_residual

Builder = Callable[[Any, TransformerLayerSubmodules, Kit], None]
"""Puts one block's module classes into the slots of a layer."""

BUILDERS: dict[type[Block], Builder] = {
    Attention: build_attention,
    DeltaNet: build_delta_net,
    ClampedExperts: build_experts,
    Experts: build_experts,
    GatedAttention: build_gated_attention,
    HeadNorms: build_head_norms,
    InputNorm: build_input_norm,
    LatentAttention: build_latent_attention,
    MLP: build_mlp,
    NormedResidual: build_normed_residual,
    ProjectionNorms: build_projection_norms,
    Residual: build_residual,
    Sinks: build_sinks,
}


def layer_spec(blocks: Layer, kit: Kit) -> ModuleSpec:
    """Builders run in the order of the blocks. A slot that none of them fills does nothing."""
    slots = TransformerLayerSubmodules()
    for block in blocks:
        BUILDERS[type(block)](block, slots, kit)
    if is_plain(blocks, kit):
        return plain_layer(slots)
    has_experts = any(isinstance(block, Experts) for block in blocks)
    return ModuleSpec(ExpertLayer if has_experts else TransformerLayer, submodules=slots)
