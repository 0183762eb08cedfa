"""Latent attention: its projections, around our packed core."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor
from torch.nn.functional import pad

from megarl.kernels.layers import rotate
from megarl.models.attention import PackedAttention, Segments
from megarl.models.blocks.latent_attention import LATENT_NORM_EPS, LatentAttention
from megarl.models.builders.kit import Kit, bound


class LatentSelfAttention(torch.nn.Module):
    """Expands the latents to this TP rank's heads, and attends as usual."""

    def __init__(
        self, config: TransformerConfig, block: LatentAttention, kit: Kit, **_: Any
    ) -> None:
        super().__init__()
        latent = block.latent
        self._latent = latent
        self._groups = kit.groups
        shared = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "skip_bias_add": False,
            "is_expert": False,
            "tp_group": kit.tp_group,
        }

        def up(inputs: int, head_dim: int) -> torch.nn.Module:
            return kit.column_linear(inputs, block.heads * head_dim, gather_output=False, **shared)

        if latent.query_rank:
            self.q_down = _whole_linear(block.hidden, latent.query_rank, kit)
            self.q_norm = kit.norm(config, latent.query_rank, LATENT_NORM_EPS)
        self.q_up = up(latent.query_rank or block.hidden, latent.key_dim)
        self.kv_down = _whole_linear(block.hidden, latent.kv_rank + latent.rotary_dim, kit)
        self.kv_norm = kit.norm(config, latent.kv_rank, LATENT_NORM_EPS)
        self.kv_up = up(latent.kv_rank, latent.plain_dim + latent.value_dim)
        self.core_attention = PackedAttention(
            config, kit.groups, block.expanded, kit.attention_kernel
        )
        self.linear_proj = kit.row_linear(
            block.heads * latent.value_dim, block.hidden, input_is_parallel=True, **shared
        )

    def forward(self, hidden: Tensor, packed_seq_params: Segments, **_: Any) -> tuple[Tensor, None]:
        """`hidden` is [tokens, 1, hidden]; with sequence parallelism, this rank's tokens."""
        segments = packed_seq_params
        q = self._queries(hidden, segments)
        k, v = self._keys_and_values(hidden, segments)
        value_dim = v.shape[2]
        output = self.core_attention(q, k, pad(v, (0, k.shape[2] - value_dim)), None, segments)
        return self.linear_proj(output[..., :value_dim].flatten(1)[:, None].contiguous())

    def _queries(self, hidden: Tensor, segments: Segments) -> Tensor:
        latent = self._latent
        narrow = self.q_norm(self.q_down(hidden)) if latent.query_rank else hidden
        q, _bias = self.q_up(narrow)
        by_head = q.view(len(q), -1, latent.key_dim)
        plain, rotary = by_head.split([latent.plain_dim, latent.rotary_dim], 2)
        return torch.cat([plain, _rotate_pairs(rotary, segments)], 2)

    def _keys_and_values(self, hidden: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        latent = self._latent
        narrow, rotary = self.kv_down(hidden).split([latent.kv_rank, latent.rotary_dim], 2)
        kv, _bias = self.kv_up(self.kv_norm(narrow.contiguous()))
        by_head = kv.view(len(kv), -1, latent.plain_dim + latent.value_dim)
        plain, v = by_head.split([latent.plain_dim, latent.value_dim], 2)
        rotary = _rotate_pairs(self._for_all_heads(rotary.contiguous()), segments)
        return torch.cat([plain, rotary.expand(-1, plain.shape[1], -1)], 2), v

    def _for_all_heads(self, x: Tensor) -> Tensor:
        """`x` for all tokens, on every TP rank. The backward pass sums the ranks' gradients."""
        group = self._groups.tp
        if self._groups.layout.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x, True, group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, group)


def _rotate_pairs(x: Tensor, segments: Segments) -> Tensor:
    """RoPE on adjacent channels. It reorders them, alike in queries and keys."""
    halves = x.unflatten(2, (-1, 2)).mT.flatten(2)
    return rotate(halves, segments.cos, segments.sin)


def _whole_linear(inputs: int, outputs: int, kit: Kit) -> torch.nn.Linear:
    """A linear layer that every TP rank holds whole, and applies to the tokens that it has."""
    device = kit.groups.world.device
    linear = torch.nn.Linear(inputs, outputs, False, device, kit.config.params_dtype)
    # Megatron sums the gradients of weights with this mark over the TP ranks.
    linear.weight.sequence_parallel = kit.config.sequence_parallel  # type: ignore[attr-defined]
    return linear


def build_latent_attention(
    block: LatentAttention, slots: TransformerLayerSubmodules, kit: Kit
) -> None:
    slots.self_attention = bound(LatentSelfAttention, block=block, kit=kit)
