"""vLLM's FP8 layers: the arguments that make them, and where they keep values and scales.

megarl writes both itself. vLLM's own reload would keep tensors of a bucket that is used again.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from megarl.engines.choice import FAST_VLLM
from megarl.engines.fp8 import FP8, Fp8Experts, Fp8Matrices, Fp8Shard, Fp8Storage
from megarl.engines.vllm_experts import DOWN, GATE_UP, stacked_weights
from megarl.errors import InputError
from megarl.models.spec import ModelSpec
from megarl.models.table import tensor_shapes
from megarl.reshard.engine_cuts import projection_cuts
from megarl.reshard.expert_weights import ExpertShard, ExpertWeights, StackedExperts

# The projections that vLLM fuses into one parameter, in its order.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_SCALE = "_scale"  # after a weight's name


def fp8_arguments() -> dict[str, Any]:
    """The engine arguments that `rollout.fp8` fixes."""
    return {
        "quantization": "fp8_per_channel",  # activations get a scale for each token
        "quantization_config": {"ignore": [r"re:.*\.gate$"]},  # Qwen3-MoE's routers would be too
        "linear_backend": "cutlass",  # other kernels reorder the weights
    }


def fp8_matrices(model: nn.Module, spec: ModelSpec, tp: int, tp_rank: int) -> Fp8Matrices:
    """The projections of vLLM's model, on one rank of a replica."""
    shapes = tensor_shapes(spec)
    cuts = projection_cuts(spec, tp)
    shards = {}
    for module, names in _by_module(cuts).items():
        sizes = [list(shapes[name]) for name in names]
        for name, size in zip(names, sizes, strict=True):
            size[cuts[name].dim] = len(cuts[name].parts[tp_rank])
        rows = [height for height, _ in sizes]
        values = model.get_parameter(f"{module}.weight").detach().T  # as CUTLASS takes it
        scales = _scales(model, f"{module}.weight", values, (sum(rows), sizes[0][1]))
        for name, *own in zip(names, values.split(rows), scales.split(rows), strict=True):
            shards[name] = [Fp8Shard(cuts[name].dim, cuts[name].parts[tp_rank], Fp8Storage(*own))]
    return Fp8Matrices(shards)


def fp8_experts(model: nn.Module, spec: ModelSpec, shard: ExpertShard) -> Fp8Experts:
    """The routed experts of vLLM's model."""
    weights = stacked_weights(model, spec, shard)
    modules = [
        name.removesuffix(DOWN) for name, _ in model.named_parameters() if name.endswith(DOWN)
    ]
    scales = {}
    for module, (layer, (gate_up, down)) in zip(modules, weights.layers.items(), strict=True):
        scales[layer] = StackedExperts(
            _scales(model, module + GATE_UP, gate_up, gate_up.shape),
            _scales(model, module + DOWN, down, down.shape),
        )
    return Fp8Experts(weights, ExpertWeights(shard, scales))


def fp8_parameters(model: nn.Module, spec: ModelSpec) -> set[str]:
    """The names of the values and scales that the two functions above fill."""
    dense = {model.get_parameter(f"{path}.weight") for path in _by_module(projection_cuts(spec, 1))}
    weights = [
        name
        for name, parameter in model.named_parameters()
        if parameter in dense or name.endswith((GATE_UP, DOWN))
    ]
    return {name + suffix for name in weights for suffix in ("", _SCALE)}


def _by_module(names: Iterable[str]) -> dict[str, list[str]]:
    """The Hugging Face matrices in each of vLLM's linear layers, in the order of its rows."""
    fused_into = {part: fused for fused, parts in FUSED.items() for part in parts}
    modules = {}
    for name in names:
        parent, projection, _ = name.rsplit(".", 2)
        module = fused_into.get(projection, projection)
        parts = FUSED.get(module, [module])
        modules[f"{parent}.{module}"] = [f"{parent}.{part}.weight" for part in parts]
    return modules


def _scales(model: nn.Module, name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The scales of a weight, once it is certain that vLLM keeps both as megarl writes them."""
    module, _, weight = name.rpartition(".")
    scales = getattr(model.get_submodule(module), weight + _SCALE, None)
    has_values = values.dtype == FP8 and values.shape == shape and values.is_contiguous()
    if not has_values or scales is None or scales.shape != (*shape[:-1], 1):
        raise InputError(
            f"rollout.fp8: vLLM doesn't keep {name} in FP8 with a scale for each row. "
            f"Install vllm=={FAST_VLLM}, or remove rollout.fp8."
        )
    return scales.detach()
