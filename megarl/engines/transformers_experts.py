"""Experts for the embedded engine, which a replica's ranks split as they do in vLLM."""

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
        self, whole: nn.Module, shard: ExpertShard, group: dist.ProcessGroup | None
    ) -> None:
        """`group` has the ranks with the other shards, if there are any."""
        super().__init__()
        like = whole.get_parameter("down_proj")
        experts = len(shard.experts)
        neurons = len(shard.neurons)
        hidden = like.shape[1]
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
                gate, up = (hidden[tokens] @ self.stacked.gate_up[index].T).chunk(2, dim=1)
                result = (nn.functional.silu(gate) * up) @ self.stacked.down[index].T
                output[tokens] += result * weights[tokens, places, None]
        if self._group is not None:
            dist.all_reduce(output, group=self._group)
        return output.to(hidden.dtype)


class EmbeddedExperts:
    """Puts `ShardedExperts` into every expert layer of a transformers model."""

    def __init__(
        self, model: nn.Module, spec: ModelSpec, shard: ExpertShard, group: dist.ProcessGroup | None
    ) -> None:
        blocks = [module for module in model.modules() if hasattr(module, "experts")]
        self._layers = []
        for block in blocks:
            self._layers.append(ShardedExperts(block.get_submodule("experts"), shard, group))
            block.experts = self._layers[-1]
        stacks = [layer.stacked for layer in self._layers]
        self.weights = ExpertWeights(shard, dict(zip(spec.expert_layers, stacks, strict=True)))
        self._dtype = route_dtype(router_of(spec).experts)

    def last_routes(self, rows: int) -> Routes:
        """Of the last pass, which had so many rows: [rows, tokens, expert layers, k]."""
        chosen = torch.stack([layer.chosen for layer in self._layers], dim=1)
        return chosen.unflatten(0, (rows, -1)).cpu().numpy().astype(self._dtype)
