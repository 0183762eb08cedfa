"""GLM-4.5 and GLM-4.5-Air."""

from dataclasses import replace
from typing import ClassVar

from megarl.models.family import Json
from megarl.models.sigmoid_mixture import SigmoidMixture
from megarl.models.spec import ModelSpec


class Glm4Moe(SigmoidMixture):
    """RoPE turns part of a head."""

    architecture = "Glm4MoeForCausalLM"
    usual_count = 128
    usual_rotary_share = 0.5
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
    }

    def parse(self, config: Json) -> ModelSpec:
        return replace(
            super().parse(config),
            qkv_bias=bool(config.get("attention_bias")),
            qk_norm=bool(config.get("use_qk_norm")),
        )

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        config["rope_parameters"]["partial_rotary_factor"] = spec.rotary_share
        return config | {
            "partial_rotary_factor": spec.rotary_share,
            "attention_bias": spec.qkv_bias,
            "use_qk_norm": spec.qk_norm,
        }


FAMILY = Glm4Moe()
