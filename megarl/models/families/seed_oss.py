"""ByteDance's Seed-OSS."""

from dataclasses import replace
from typing import ClassVar

from megarl.models.families import unimplemented_but
from megarl.models.family import Family, Json
from megarl.models.spec import ModelSpec


class SeedOss(Family):
    """A Llama with one setting for the biases of attention's inputs, and one for its output's."""

    architecture = "SeedOssForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 524_288,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
    }
    # Released configs keep the dropout of their pre-training. No engine applies it, so nor do we.
    unimplemented = unimplemented_but("attention_dropout")

    def parse(self, config: Json) -> ModelSpec:
        return replace(
            super().parse(config),
            qkv_bias=bool(config["attention_bias"]),
            output_bias=bool(config.get("attention_out_bias")),
        )

    def engine_config(self, spec: ModelSpec) -> Json:
        biases = {"attention_bias": spec.qkv_bias, "attention_out_bias": spec.output_bias}
        return super().engine_config(spec) | biases

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {"attention_bias": not spec.qkv_bias, "attention_out_bias": spec.output_bias}


FAMILY = SeedOss()
