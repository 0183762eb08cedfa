"""The modules of a transformer layer, for each back end."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor
from torch.distributed import ProcessGroup

from megarl.kernels.layers import swiglu
from megarl.models.attention import PackedAttention
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        device = torch.cuda.current_device()
        super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)
        # Megatron sums the gradients of weights with this mark over the TP ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class SwiGLUMLP(MLP):
    """Megatron's fused activation goes through torch.compile, again for new pack lengths."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


def _bound(module: type, **fixed: Any) -> type:
    """`module` with some arguments fixed. Megatron's specs take classes, not partials."""

    class Bound(module):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | fixed)

    return Bound


def layer_spec(
    spec: ModelSpec, backend: Backend, tp_group: ProcessGroup
) -> tuple[ModuleSpec, type]:
    """A layer's modules, and the class of the final norm."""
    if backend.name == "te":
        from megatron.core.extensions.transformer_engine import TENorm as norm

        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        layer, norm = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"), RMSNorm
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    mlp = {"ffn_hidden_size": spec.ffn, "tp_group": tp_group}
    layer.submodules.mlp = _bound(SwiGLUMLP, submodules=layer.submodules.mlp.submodules, **mlp)
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = partial(PackedAttention, kernel=backend.attention)
    if spec.qk_norm:
        attention.q_layernorm = attention.k_layernorm = norm
    if spec.output_bias:  # Megatron's own switch would give the MLP biases too
        attention.linear_proj = _bound(attention.linear_proj, bias=True)
    return layer, norm
