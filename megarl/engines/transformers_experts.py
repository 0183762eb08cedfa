"""Experts for the embedded engine, which a replica's ranks split as they do in vLLM."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megarl.data.sample import Routes, route_dtype
from megarl.models.mixture import router_of
from megarl.models.spec import ModelSpec
from megarl.reshard.expert_weights import ExpertShard, ExpertWeights, StackedExperts


class ShardedExperts(nn.Module):
    """Takes the place of transformers' experts in one layer, and notes which were chosen."""

    def __init__(
        self, whole: nn.Module, hidden: int, shard: ExpertShard, group: dist.ProcessGroup | None
    ) -> None:
        """`group` has the ranks with the other shards, if there are any."""
        super().__init__()
        like = whole.get_parameter("down_proj")
        experts = len(shard.experts)
        neurons = len(shard.neurons)
        self.stacked = StackedExperts(
            like.new_zeros(experts, 2 * neurons, hidden), like.new_zeros(experts, hidden, neurons)
        )
        self.chosen = torch.empty(0)  # in the last pass: [tokens, k]
        self._shard = shard
        self._group = group

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        self.chosen = chosen
        output = torch.zeros_like(hidden, dtype=torch.float32)
        for index, expert in enumerate(self._shard.experts):
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            if len(tokens):
                result = self._expert(index, hidden[tokens])
                output[tokens] += result * weights[tokens, places, None]
        if self._group is not None:
            dist.all_reduce(output, group=self._group)
        return output.to(hidden.dtype)

    def _expert(self, index: int, tokens: Tensor) -> Tensor:
        """This rank's share of the output of one of its experts."""
        gate, up = (tokens @ self.stacked.gate_up[index].T).chunk(2, dim=1)
        return (nn.functional.silu(gate) * up) @ self.stacked.down[index].T


class ShardedClampedExperts(ShardedExperts):
    """gpt-oss's. Every rank keeps all of transformers' biases."""

    def __init__(
        self, whole: Any, hidden: int, shard: ExpertShard, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__(whole, hidden, shard, group)
        self.gate_up_proj_bias = whole.gate_up_proj_bias
        self.down_proj_bias = whole.down_proj_bias
        self._limit = whole.limit
        self._alpha = whole.alpha

    def _expert(self, index: int, tokens: Tensor) -> Tensor:
        expert = self._shard.experts[index]
        neurons = self._shard.neurons
        bias = self.gate_up_proj_bias[expert, 2 * neurons.start : 2 * neurons.stop]
        gate, up = (tokens @ self.stacked.gate_up[index].T).chunk(2, dim=1)
        gate = (gate + bias[0::2]).clamp(max=self._limit)
        up = (up + bias[1::2]).clamp(-self._limit, self._limit)
        output = (gate * torch.sigmoid(self._alpha * gate) * (up + 1)) @ self.stacked.down[index].T
        return output + self.down_proj_bias[expert] if neurons.start == 0 else output


class EmbeddedExperts:
    """Puts `ShardedExperts` into every expert layer of a transformers model."""

    def __init__(
        self, model: nn.Module, spec: ModelSpec, shard: ExpertShard, group: dist.ProcessGroup | None
    ) -> None:
        blocks = [module for module in model.modules() if hasattr(module, "experts")]
        module = ShardedExperts if spec.swiglu_limit is None else ShardedClampedExperts
        self._layers = []
        for block in blocks:
            self._layers.append(module(block.get_submodule("experts"), spec.hidden, shard, group))
            block.experts = self._layers[-1]
        stacks = [layer.stacked for layer in self._layers]
        self.weights = ExpertWeights(shard, dict(zip(spec.expert_layers, stacks, strict=True)))
        self._dtype = route_dtype(router_of(spec).experts)

    def last_routes(self, rows: int) -> Routes:
        """Of the last pass, which had so many rows: [rows, tokens, expert layers, k]."""
        chosen = torch.stack([layer.chosen for layer in self._layers], dim=1)
        return chosen.unflatten(0, (rows, -1)).cpu().numpy().astype(self._dtype)
