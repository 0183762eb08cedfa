"""Megatron's MLP, with our activation."""

from typing import Any

from megatron.core.transformer import mlp
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from megarl.kernels.layers import swiglu
from megarl.models.blocks.mlp import MLP
from megarl.models.builders.kit import Kit, bound


class SwiGLUMLP(mlp.MLP):
    """An MLP with our SwiGLU kernel. Megatron's would be compiled again for new pack lengths."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        return self.linear_fc2(swiglu(gate_and_up))


def build_mlp(block: MLP, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.pre_mlp_layernorm, linear_fc1 = kit.fuse(slots.pre_mlp_layernorm)
    linears = mlp.MLPSubmodules(linear_fc1=linear_fc1, linear_fc2=kit.row_linear)
    slots.mlp = bound(
        SwiGLUMLP, submodules=linears, ffn_hidden_size=block.width, tp_group=kit.tp_group
    )
