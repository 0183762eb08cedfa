"""Mixtral."""

from typing import ClassVar

from megarl.models.blocks.experts import ExpertNames
from megarl.models.family import Json, with_window
from megarl.models.mixture import Mixture
from megarl.models.spec import ModelSpec


class Mixtral(Mixture):
    """Every layer has experts, and the sliding window if there is one."""

    architecture = "MixtralForCausalLM"
    names = ExpertNames(
        router="block_sparse_moe.gate.weight",
        gate="block_sparse_moe.experts.{expert}.w1.weight",
        up="block_sparse_moe.experts.{expert}.w3.weight",
        down="block_sparse_moe.experts.{expert}.w2.weight",
    )
    count_fields = ("num_local_experts", "num_experts")
    usual_count = 8
    width_field = "intermediate_size"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
    }
    usual_theta = 1e6
    unimplemented = (*Mixture.unimplemented, "layer_types")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        return with_window(spec, config, usual_layers=range(spec.layers))

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        config.pop("layer_types", None)
        return config


FAMILY = Mixtral()
