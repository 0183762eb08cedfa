"""Mistral."""

from typing import ClassVar

from megarl.models.family import Family, Json, with_window
from megarl.models.spec import ModelSpec


class Mistral(Family):
    """Every layer has the sliding window, unless `layer_types` names some."""

    architecture = "MistralForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        return with_window(spec, config, usual_layers=range(spec.layers))

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        if all(spec.windows):
            del config["layer_types"]
        elif any(spec.windows):
            config["model_type"] = "ministral"  # transformers' name for a Mistral with both kinds
        return config


FAMILY = Mistral()
