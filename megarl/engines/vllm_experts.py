"""vLLM's experts: the arguments that they need, and their weights."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.families import family_named
from megarl.models.spec import ModelSpec
from megarl.reshard.expert_weights import (
    AlternatingExperts,
    ExpertShard,
    ExpertWeights,
    StackedExperts,
)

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
    form = AlternatingExperts if family_named(spec.family).transposed_stacks else StackedExperts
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
        layers[layer] = form(gate_up, down)
    return ExpertWeights(shard, layers)


def on_any_ranks(spec: ModelSpec) -> AbstractContextManager[object]:
    """Hides the trainer's ranks from vLLM's gpt-oss while it is built.

    It asserts that their number divides an expert's width, though only a replica's ranks cut that.
    """
    if spec.family != "gpt_oss":
        return nullcontext()
    alone = SimpleNamespace(is_initialized=lambda: False)
    return patch("vllm.model_executor.models.gpt_oss.dist", alone)


def holds_bias(model: nn.Module, shard: ExpertShard, name: str, tensor: Tensor) -> bool:
    """Whether vLLM has this rank's share of one of the biases of gpt-oss's experts."""
    experts, _, bias = name.rpartition(".")
    own = tensor[shard.experts.start : shard.experts.stop]
    if bias == "gate_up_proj_bias":
        expected = own[:, 2 * shard.neurons.start : 2 * shard.neurons.stop]
        return model.get_parameter(f"{experts}.routed_experts.w13_bias").equal(expected)
    expected = own * (shard.neurons.start == 0)  # one rank of those that slice an expert adds it
    return model.get_parameter(f"{experts}.routed_experts.w2_bias").equal(expected)
