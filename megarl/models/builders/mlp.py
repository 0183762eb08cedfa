"""Megatron's MLP, with our activation."""

from typing import Any

from megatron.core.transformer import mlp
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor
from torch.nn.functional import gelu

from megarl.kernels.layers import swiglu
from megarl.models.blocks.mlp import MLP
from megarl.models.builders.kit import Kit, bound


class SwiGLUMLP(mlp.MLP):
    """An MLP with our SwiGLU kernel. Megatron's would be compiled again for new pack lengths."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        return self.linear_fc2(swiglu(gate_and_up))


class GeGLUMLP(mlp.MLP):
    """An MLP whose gate passes the tanh approximation of GELU."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        gate, up = gate_and_up.chunk(2, -1)
        return self.linear_fc2(gelu(gate, approximate="tanh") * up)


def build_mlp(block: MLP, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.pre_mlp_layernorm, linear_fc1 = kit.fuse(slots.pre_mlp_layernorm)
    linears = mlp.MLPSubmodules(linear_fc1=linear_fc1, linear_fc2=kit.row_linear)
    module = SwiGLUMLP if block.activation == "silu" else GeGLUMLP
    slots.mlp = bound(
        module, submodules=linears, ffn_hidden_size=block.width, tp_group=kit.tp_group
    )
