"""Llama 2 and 3, and SmolLM2."""

from dataclasses import replace
from typing import ClassVar

from megarl.models.family import Family, Json
from megarl.models.spec import ModelSpec


class Llama(Family):
    """`attention_bias` gives all four of attention's projections a bias."""

    architecture = "LlamaForCausalLM"
    defaults: ClassVar[Json] = {"max_position_embeddings": 2048}

    def parse(self, config: Json) -> ModelSpec:
        biased = bool(config.get("attention_bias"))
        return replace(super().parse(config), qkv_bias=biased, output_bias=biased)


FAMILY = Llama()
