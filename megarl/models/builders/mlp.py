"""Megatron's MLP, with our activation."""

from typing import Any

from megatron.core.transformer import mlp
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor
from torch.nn.functional import gelu

from megarl.kernels.layers import swiglu
from megarl.models.blocks.mlp import MLP
from megarl.models.builders.kit import Kit, bound

_LEAST_FUSED_WIDTH = 1024  # below it there is too little to gain for the time that QuACK compiles
_FUSED_ALIGNMENT = 16  # of both sizes, for its copies of tiles


class SwiGLUMLP(mlp.MLP):
    """An MLP with our SwiGLU kernel. Megatron's would be compiled again for new pack lengths."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        return self.linear_fc2(swiglu(gate_and_up))


class FusedMLP(mlp.MLP):
    """An MLP whose products apply SwiGLU. Its linear layers only hold the weights."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        from megarl.kernels.mlp_quack import fused_mlp

        output = fused_mlp(hidden.flatten(0, 1), self.linear_fc1.weight, self.linear_fc2.weight)
        return output.view(hidden.shape), None


class GeGLUMLP(mlp.MLP):
    """An MLP whose gate passes the tanh approximation of GELU."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        gate, up = gate_and_up.chunk(2, -1)
        return self.linear_fc2(gelu(gate, approximate="tanh") * up)


def build_mlp(block: MLP, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.pre_mlp_layernorm, linear_fc1 = kit.fuse(slots.pre_mlp_layernorm)
    linears = mlp.MLPSubmodules(linear_fc1=linear_fc1, linear_fc2=kit.row_linear)
    module: type = SwiGLUMLP
    if block.activation != "silu":
        module = GeGLUMLP
    elif _can_fuse(block, kit) and linear_fc1 is kit.column_linear:
        module = FusedMLP
    slots.mlp = bound(
        module, submodules=linears, ffn_hidden_size=block.width, tp_group=kit.tp_group
    )


def _can_fuse(block: MLP, kit: Kit) -> bool:
    """Not under TP, where the linear layers also do the communication."""
    is_aligned = block.width % _FUSED_ALIGNMENT == block.hidden % _FUSED_ALIGNMENT == 0
    is_wide = block.width >= _LEAST_FUSED_WIDTH
    return kit.fused_mlp and kit.tp_group.size() == 1 and is_wide and is_aligned
