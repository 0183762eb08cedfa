"""A mixture of experts in the slot of Megatron's MLP."""

import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig, mlp
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor

from megarl.models.attention import Segments
from megarl.models.blocks.experts import ClampedExperts, Experts
from megarl.models.builders.kit import Kit, bound
from megarl.models.builders.mlp import SwiGLUMLP
from megarl.models.routed_experts import RoutedExperts
from megarl.models.router import Routing, TopKRouter


class ExpertLayer(TransformerLayer):
    """A layer that hands each pack's routing to its mixture."""

    config: TransformerConfig

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.config.fp8 and self.mlp.shared is None:
            # This only picks the mixture's checkpoint. Transformer Engine's refuses the routing
            # for a module that has none of its layers. Attention stays in FP8.
            self.config = copy.copy(self.config)
            self.config.fp8 = None

    def forward(self, *args: Any, packed_seq_params: Segments, **options: Any) -> Any:
        # The mask is all that Megatron passes on to an MLP, and keeps for its recomputation.
        options["padding_mask"] = packed_seq_params.routing
        return super().forward(*args, packed_seq_params=packed_seq_params, **options)


class MixtureOfExperts(torch.nn.Module):
    """The router, the experts behind it, and any shared expert."""

    def __init__(self, config: TransformerConfig, block: Experts, kit: Kit) -> None:
        super().__init__()
        dtype = config.params_dtype
        device = kit.groups.world.device
        self._groups = kit.groups
        self.router = TopKRouter(block.router, block.hidden, dtype, device)
        self.experts = RoutedExperts(block, kit.groups, dtype)
        self.shared = _shared_expert(block.shared_width, kit) if block.shared else None
        self.shared_gate = None
        if block.names.shared_gate:
            gate = torch.empty(1, block.hidden, dtype=dtype, device=device)
            self.shared_gate = torch.nn.Parameter(gate)
        self.output_bias = None
        if isinstance(block, ClampedExperts):
            bias = torch.empty(block.router.experts, block.hidden, dtype=dtype, device=device)
            self.output_bias = torch.nn.Parameter(bias)
        for weight in (*self.router.parameters(), self.shared_gate, self.output_bias):
            if weight is not None:  # Megatron sums the gradients with this mark over the TP ranks
                weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def set_layer_number(self, number: int) -> None:
        """Megatron calls this, and counts the whole model's layers from 1."""
        self._layer = number - 1

    def forward(self, hidden: Tensor, padding_mask: Routing) -> tuple[Tensor, None]:
        """`hidden` is [tokens, 1, hidden]. ExpertLayer explains the other's name."""
        tokens = hidden.squeeze(1)
        experts, weights = self.router(tokens, padding_mask, self._layer)
        layout = self._groups.layout
        if layout.tp > 1 and not layout.sequence_parallel:
            output = self._share_among_tp_ranks(tokens, experts, weights)[:, None]
        else:
            output = self.experts(tokens, experts, weights)[:, None]
        if self.output_bias is not None:  # here, so that it is added once however experts are cut
            by_expert = weights.new_zeros(len(tokens), len(self.output_bias))
            by_expert = by_expert.scatter(1, experts, weights).to(output.dtype)
            output = output + (by_expert @ self.output_bias)[:, None]
        if self.shared is not None:
            shared, _bias = self.shared(hidden)
            if self.shared_gate is not None:
                shared = shared * torch.nn.functional.linear(hidden, self.shared_gate).sigmoid()
            output = output + shared
        return output, None

    def _share_among_tp_ranks(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Every TP rank has all the tokens, and takes an equal share of them to the experts."""
        group = self._groups.tp
        padding = -len(tokens) % group.size()  # whose weights are 0

        def share(values: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(values, (0, 0, 0, padding))
            return tensor_parallel.scatter_to_sequence_parallel_region(padded, group)

        output = self.experts(share(tokens), share(experts), share(weights))
        gathered = tensor_parallel.gather_from_sequence_parallel_region(output, False, group)
        return gathered[: len(tokens)]


def _shared_expert(width: int, kit: Kit) -> SwiGLUMLP:
    config = copy.copy(kit.config)
    config.ffn_hidden_size = width  # the second linear layer reads it from here
    linears = mlp.MLPSubmodules(linear_fc1=kit.column_linear, linear_fc2=kit.row_linear)
    return SwiGLUMLP(config, linears, ffn_hidden_size=width, tp_group=kit.tp_group)


def build_experts(block: Experts, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.mlp = bound(MixtureOfExperts, block=block, kit=kit)
