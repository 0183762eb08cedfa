"""vLLM's experts: the arguments that they need, and their weights."""

from typing import Any

from torch import nn

from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.spec import ModelSpec
from megarl.reshard.expert_weights import ExpertShard, ExpertWeights, StackedExperts

GATE_UP = ".w13_weight"
DOWN = ".w2_weight"


def expert_arguments(config: Config) -> dict[str, Any]:
    """The engine arguments that a model with experts fixes."""
    return {
        # Other kernels reorder the weights once they are loaded, or never call the router.
        "moe_backend": "triton",
        "quantization": None,
        "enable_expert_parallel": config.rollout.expert_parallel,
        "expert_placement_strategy": "linear",
        "enable_eplb": False,
    }


def stacked_weights(model: nn.Module, spec: ModelSpec, shard: ExpertShard) -> ExpertWeights:
    """The experts of vLLM's model. Its own loader takes whole experts, and tells of no gap."""
    parameters = dict(model.named_parameters())
    modules = [name.removesuffix(DOWN) for name in parameters if name.endswith(DOWN)]
    layers = {}
    for layer, module in zip(spec.expert_layers, modules, strict=True):
        gate_up = parameters[module + GATE_UP].detach()
        down = parameters[module + DOWN].detach()
        expected = (len(shard.experts), spec.hidden, len(shard.neurons))
        if down.shape != expected:
            raise InputError(
                f"vLLM's {module} has the shape {tuple(down.shape)}, and not {expected}. "
                "Remove what rollout.vllm says about experts, and install vllm==0.26.0."
            )
        layers[layer] = StackedExperts(gate_up, down)
    return ExpertWeights(shard, layers)
