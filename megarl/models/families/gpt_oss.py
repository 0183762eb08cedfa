"""OpenAI's gpt-oss."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.attention import Sinks
from megarl.models.blocks.block import Block, Layer
from megarl.models.blocks.experts import ClampedExperts, ExpertNames, Router
from megarl.models.families import not_implemented
from megarl.models.family import FULL, Json, with_window
from megarl.models.mixture import Mixture, router_of
from megarl.models.rope import yarn_amplitude
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights
from megarl.models.transposed_stacks import unstacked_experts

# vLLM, and transformers until lately, assume these values.
_FIXED = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


class GptOss(Mixture):
    """Attention with sinks, a window on every second layer, and clamped experts with biases."""

    architecture = "GptOssForCausalLM"
    names = ExpertNames(router="mlp.router.weight")
    count_fields = ("num_local_experts", "num_experts")
    usual_count = 128
    width_field = "intermediate_size"
    usual_theta = 150_000
    transposed_stacks = True
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_experts_per_tok": 4,
    }

    def widens(self, config: Json) -> bool:
        return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"

    def check(self, config: Json) -> None:
        super().check(config)
        for name, value in _FIXED.items():
            if config.get(name, value) != value:
                raise not_implemented(name, config[name])
        if not config.get("rope_scaling") and not config.get("rope_parameters"):
            raise InputError("rope_parameters is missing. Use the released config.json.")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        spec = with_window(spec, config, usual_layers=range(0, spec.layers, 2))
        biased = bool(config["attention_bias"])
        limit = _FIXED["swiglu_limit"]
        return replace(spec, qkv_bias=biased, output_bias=biased, sinks=True, swiglu_limit=limit)

    def router(self, config: Json) -> Router:
        return replace(super().router(config), biased=True)

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        norm, attention, *rest = super().layer(spec, index)
        return (norm, attention, Sinks(spec.heads), *rest)

    def mlp(self, spec: ModelSpec, index: int) -> Block:
        assert spec.swiglu_limit is not None
        router = router_of(spec)
        return ClampedExperts(
            spec.hidden, spec.expert_ffn, router, 0, self.names, spec.swiglu_limit
        )

    def unpacked(self, spec: ModelSpec, tensors: StoredWeights) -> StoredWeights:
        return unstacked_experts(tensors)

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        if not any(spec.windows):  # transformers needs a window all the same
            config["sliding_window"] = spec.rope.max_positions
            config["layer_types"] = [FULL] * spec.layers
        return config

    def vllm_config(self, spec: ModelSpec) -> Json:
        """Where no layer slides, vLLM would give all of them transformers' unused window."""
        return super().vllm_config(spec) | {"sliding_window": spec.window}

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        is_yarn = spec.rope.kind == "yarn"
        usual_amplitude = yarn_amplitude(spec.rope.scaling.get("factor", 1.0))
        return {
            "rope_type": not is_yarn,
            "attention_factor": spec.rope.amplitude != usual_amplitude,
            "attention_bias": not spec.qkv_bias,
            "rms_norm_eps": spec.norm_eps != 1e-5,
            "tie_word_embeddings": spec.tied,
        }


FAMILY = GptOss()
