"""Qwen2 and Qwen2.5."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.family import Family, Json, with_window
from megarl.models.spec import ModelSpec


class Qwen(Family):
    """What Qwen2 and Qwen3 share: a sliding window that may begin at a later layer."""

    defaults: ClassVar[Json] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if not config.get("use_sliding_window"):
            return spec
        first = max(config["max_window_layers"], 0)  # despite its name, it counts the full layers
        return with_window(spec, config, usual_layers=range(first, spec.layers))

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        if any(spec.windows):
            config["use_sliding_window"] = True
            # layer_types decides. vLLM refuses a mix of layers with any other value here.
            config["max_window_layers"] = spec.layers
        return config


class Qwen2(Qwen):
    """The query, key and value projections have biases."""

    architecture = "Qwen2ForCausalLM"

    def parse(self, config: Json) -> ModelSpec:
        return replace(super().parse(config), qkv_bias=True)

    def vllm_config(self, spec: ModelSpec) -> Json:
        if spec.head_dim * spec.heads != spec.hidden:
            raise InputError("vLLM ignores a qwen2 model's head_dim. Use rollout.engine=embedded.")
        return super().vllm_config(spec)


FAMILY = Qwen2()
