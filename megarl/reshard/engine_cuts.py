"""Which part of each dense tensor an engine rank holds, so that a weight sync sends it no more."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from megarl.config.schema import Rollout
from megarl.models.entry import Shape
from megarl.models.spec import ModelSpec
from megarl.models.table import EMBEDDING, HEAD, tensor_shapes

# Those whose classes in vLLM 0.26.0 have been read. Any other family gets whole tensors.
_FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "granite",
    "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe",
)  # fmt: skip
# vLLM's arguments that can change its split, or make its loader read beyond a rank's part.
_RESHAPING = re.compile("quantization|model_impl|model_class|hf_overrides|lora|_parallel_size")
_PROJECTION = re.compile(
    r"model\.layers\.\d+\.(?:self_attn|mlp|mlp\.shared_experts?)\.(\w+)_proj\.(weight|bias)"
)
_VOCAB_MULTIPLE = 64  # vLLM pads the vocabulary to it, and then cuts


class Cut(NamedTuple):
    """How a replica's ranks divide one tensor."""

    dim: int
    parts: tuple[range, ...]  # for each rank. Several may have the same one


def engine_cuts(spec: ModelSpec, settings: Rollout) -> dict[str, Cut]:
    """The tensors whose split is certain, for settings without `auto`. All others go whole."""
    is_known = (
        settings.engine == "vllm"
        and spec.family in _FAMILIES
        and not any(_RESHAPING.search(name) for name in settings.vllm)
    )
    if settings.tp == 1 or settings.sync_whole or not is_known:
        return {}
    cuts = {
        name: _cut(name, shape, spec.kv_heads, settings.tp)
        for name, shape in tensor_shapes(spec).items()
    }
    return {name: cut for name, cut in cuts.items() if cut}


def projection_cuts(spec: ModelSpec, tp: int) -> dict[str, Cut]:
    """The matrices of attention, MLPs and shared experts, in a family whose split is certain."""
    cuts = {
        name: _cut(name, shape, spec.kv_heads, tp)
        for name, shape in tensor_shapes(spec).items()
        if name.endswith("_proj.weight")
    }
    return {name: cut for name, cut in cuts.items() if cut}


def _cut(name: str, shape: Shape, kv_heads: int, tp: int) -> Cut | None:
    if name in (EMBEDDING, HEAD):
        padded = math.ceil(shape[0] / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
        return Cut(0, _parts(shape[0], padded // tp, range(tp)))
    match = _PROJECTION.fullmatch(name)
    if not match:
        return None
    projection, kind = match.groups()
    if projection in ("q", "k", "v", "gate", "up"):
        # With fewer KV heads than ranks, consecutive ranks hold the same head.
        count = min(tp, kv_heads) if projection in ("k", "v") else tp
        return Cut(
            0, _parts(shape[0], shape[0] // count, [rank * count // tp for rank in range(tp)])
        )
    if projection in ("o", "down") and kind == "weight":
        return Cut(1, _parts(shape[1], shape[1] // tp, range(tp)))
    return None


def _parts(length: int, size: int, numbers: Iterable[int]) -> tuple[range, ...]:
    return tuple(range(length)[number * size : (number + 1) * size] for number in numbers)
