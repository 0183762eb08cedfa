"""Qwen3's mixtures of experts."""

from dataclasses import replace

from megarl.models.families.qwen2_moe import QwenMoe
from megarl.models.family import Json
from megarl.models.spec import ModelSpec


class Qwen3Moe(QwenMoe):
    """Each head's query and key have a norm, and there is no shared expert."""

    architecture = "Qwen3MoeForCausalLM"
    usual_count = 128
    defaults = QwenMoe.defaults | {
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    def parse(self, config: Json) -> ModelSpec:
        return replace(super().parse(config), qk_norm=True)


FAMILY = Qwen3Moe()
