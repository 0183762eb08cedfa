"""Dense Qwen3."""

from dataclasses import replace

from megarl.models.families.qwen2 import Qwen
from megarl.models.family import Json
from megarl.models.spec import ModelSpec


class Qwen3(Qwen):
    """Each head's query and key have a norm."""

    architecture = "Qwen3ForCausalLM"
    defaults = Qwen.defaults | {"head_dim": 128}
    unimplemented = (*Qwen.unimplemented, "attention_bias")

    def parse(self, config: Json) -> ModelSpec:
        return replace(super().parse(config), qk_norm=True)


FAMILY = Qwen3()
