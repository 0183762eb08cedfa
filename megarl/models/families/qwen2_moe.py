"""Qwen1.5-MoE and Qwen2-MoE."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.experts import ExpertNames, Router
from megarl.models.family import Json
from megarl.models.mixture import Mixture, router_of
from megarl.models.spec import ModelSpec


class QwenMoe(Mixture):
    """What Qwen's mixtures share: which layers are dense, and weights that needn't sum to 1."""

    defaults: ClassVar[Json] = {"max_position_embeddings": 32768, "decoder_sparse_step": 1}
    unimplemented = (*Mixture.unimplemented, "use_sliding_window", "attention_bias")

    def expert_layers(self, config: Json, layers: int) -> Iterable[int]:
        dense = config.get("mlp_only_layers") or ()
        step = config["decoder_sparse_step"]
        return [index for index in range(layers) if index not in dense and (index + 1) % step == 0]

    def router(self, config: Json) -> Router:
        return replace(super().router(config), normalized=bool(config.get("norm_topk_prob")))

    def engine_config(self, spec: ModelSpec) -> Json:
        dense = [index for index in range(spec.layers) if index not in spec.expert_layers]
        return super().engine_config(spec) | {
            "norm_topk_prob": router_of(spec).normalized,
            "decoder_sparse_step": 1,
            "mlp_only_layers": dense,
        }


class Qwen2Moe(QwenMoe):
    """Every token also passes a shared expert, whose output a sigmoid gate scales."""

    architecture = "Qwen2MoeForCausalLM"
    names = ExpertNames(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate.weight")
    count_fields = ("num_experts",)
    usual_count = 60
    defaults = QwenMoe.defaults | {
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
    }

    def parse(self, config: Json) -> ModelSpec:
        shared = int(config["shared_expert_intermediate_size"])
        if shared < 1:
            raise InputError(f"shared_expert_intermediate_size={shared} is not implemented.")
        return replace(super().parse(config), qkv_bias=bool(config["qkv_bias"]), shared_ffn=shared)

    def engine_config(self, spec: ModelSpec) -> Json:
        return super().engine_config(spec) | {
            "shared_expert_intermediate_size": spec.shared_ffn,
            "qkv_bias": spec.qkv_bias,
        }

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {
            "qkv_bias": not spec.qkv_bias,
            "head_dim": spec.heads * spec.head_dim != spec.hidden,
        }


FAMILY = Qwen2Moe()
