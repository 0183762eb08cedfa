"""IBM's dense Granite."""

import math
from dataclasses import replace

from megarl.errors import InputError
from megarl.models.families import unimplemented_but
from megarl.models.families.llama import Llama
from megarl.models.family import Json
from megarl.models.spec import ModelSpec

# The field of the spec for each of config.json's.
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention_scale",
    "logits_scaling": "logit_divisor",
}


class Granite(Llama):
    """A Llama that scales its embeddings, its branches, its attention scores and its logits."""

    architecture = "GraniteForCausalLM"
    defaults = Llama.defaults | dict.fromkeys(_MULTIPLIERS, 1.0)
    # Released configs keep the dropout of their pre-training. No engine applies it, so nor do we.
    unimplemented = unimplemented_but("attention_dropout")

    def parse(self, config: Json) -> ModelSpec:
        scales: Json = {}
        for name, field in _MULTIPLIERS.items():
            if not isinstance(config[name], int | float) or not 0 < config[name] < math.inf:
                raise InputError(f"{name}={config[name]!r} must be a positive number.")
            scales[field] = float(config[name])
        return replace(super().parse(config), **scales)

    def engine_config(self, spec: ModelSpec) -> Json:
        multipliers = {name: getattr(spec, field) for name, field in _MULTIPLIERS.items()}
        return super().engine_config(spec) | multipliers


FAMILY = Granite()
