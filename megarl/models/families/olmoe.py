"""OLMoE."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.block import Block
from megarl.models.blocks.experts import Router
from megarl.models.blocks.norms import ProjectionNorms
from megarl.models.family import Json
from megarl.models.mixture import Mixture, router_of
from megarl.models.spec import ModelSpec


class Olmoe(Mixture):
    """The norms on queries and keys span all heads."""

    architecture = "OlmoeForCausalLM"
    usual_count = 64
    width_field = "intermediate_size"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-5,
    }
    unimplemented = (*Mixture.unimplemented, "attention_bias", "sliding_window")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if spec.heads * spec.head_dim != spec.hidden:
            raise InputError(f"head_dim={spec.head_dim} must be hidden_size over the heads.")
        return replace(spec, qk_norm=True)

    def router(self, config: Json) -> Router:
        return replace(super().router(config), normalized=bool(config.get("norm_topk_prob")))

    def query_key_norms(self, spec: ModelSpec) -> Block:
        return ProjectionNorms(spec.heads, spec.kv_heads, spec.head_dim)

    def engine_config(self, spec: ModelSpec) -> Json:
        return super().engine_config(spec) | {"norm_topk_prob": router_of(spec).normalized}

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {
            "rms_norm_eps": spec.norm_eps != 1e-5,
            "norm_topk_prob": router_of(spec).normalized,
            "tie_word_embeddings": spec.tied,
        }


FAMILY = Olmoe()
