"""The norms inside a layer."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor
from torch.distributed import ProcessGroup

from megarl.models.blocks.norms import HeadNorms, InputNorm, ProjectionNorms
from megarl.models.builders.kit import Kit, bound


class ProjectionNorm(torch.nn.Module):
    """An RMS norm over all heads, of which this TP rank has some."""

    def __init__(
        self, config: TransformerConfig, eps: float, width: int, group: ProcessGroup, **_: Any
    ) -> None:
        super().__init__()
        self._eps = eps
        self._width = width
        self._group = group
        device = torch.cuda.current_device()
        weight = torch.empty(width // group.size(), dtype=config.params_dtype, device=device)
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [tokens, 1, this rank's heads, size]."""
        flat = x.flatten(2)
        if self._group.size() == 1:
            return torch.rms_norm(flat, self.weight.shape, self.weight, self._eps).view(x.shape)
        squares = flat.float().square().sum(2, keepdim=True)
        # The first sums in the forward pass, and the second in the backward pass.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, self._group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, self._group)
        normed = flat * torch.rsqrt(squares / self._width + self._eps)
        return (normed.to(x.dtype) * self.weight).view(x.shape)


def build_input_norm(block: InputNorm, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    setattr(slots, block.module, kit.norm)


def build_head_norms(block: HeadNorms, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    attention = slots.self_attention.submodules
    attention.q_layernorm = kit.norm
    attention.k_layernorm = kit.norm


def build_projection_norms(
    block: ProjectionNorms, slots: TransformerLayerSubmodules, kit: Kit
) -> None:
    def norm(heads: int) -> type:
        return bound(ProjectionNorm, width=heads * block.head_dim, group=kit.tp_group)

    attention = slots.self_attention.submodules
    attention.q_layernorm = norm(block.heads)
    attention.k_layernorm = norm(block.kv_heads)
