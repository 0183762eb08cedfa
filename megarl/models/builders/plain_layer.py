"""The usual dense layer, in which each norm's pass over the stream also does the additions."""

from dataclasses import replace
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor

from megarl.kernels.layers import add_and_norm
from megarl.models.attention import Segments
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Layer
from megarl.models.blocks.mlp import MLP
from megarl.models.blocks.norms import HeadNorms, InputNorm
from megarl.models.blocks.residual import Residual
from megarl.models.builders.kit import Kit, RMSNorm

_BLOCKS = [InputNorm, Attention, Residual, InputNorm, MLP, Residual]


class StreamNorm(RMSNorm):
    """Adds a branch to the stream, and gives the new stream and its norm."""

    def forward(  # type: ignore[override]
        self, stream: Tensor, branch: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return add_and_norm(stream, branch, self.weight, self.eps)


class PlainLayer(TransformerLayer):
    """Megatron's layer, with the same modules under the same names."""

    def forward(
        self, hidden_states: Tensor, packed_seq_params: Segments, **_: Any
    ) -> tuple[Tensor, None]:
        stream, x = self.input_layernorm(hidden_states, None)
        branch, bias = self.self_attention(x, packed_seq_params, attention_mask=None)
        if bias is not None:
            branch = branch + bias
        stream, x = self.pre_mlp_layernorm(stream, branch)
        if self.recompute_mlp:
            branch, _bias = tensor_parallel.checkpoint(self.mlp, False, x)
        else:
            branch, _bias = self.mlp(x)
        return stream + branch, None


def is_plain(blocks: Layer, kit: Kit) -> bool:
    """Whether PlainLayer computes these blocks."""
    kinds = [type(block) for block in blocks if type(block) is not HeadNorms]
    scales = {block.scale for block in blocks if isinstance(block, Residual)}
    return kinds == _BLOCKS and scales == {1} and kit.norm is RMSNorm


def plain_layer(slots: TransformerLayerSubmodules) -> ModuleSpec:
    slots = replace(slots, input_layernorm=StreamNorm, pre_mlp_layernorm=StreamNorm)
    return ModuleSpec(PlainLayer, submodules=slots)
