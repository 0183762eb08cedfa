"""Gemma 3 without a vision tower: 270M and 1B."""

from dataclasses import replace
from typing import ClassVar

from megarl.models.alternating import Alternating
from megarl.models.blocks.block import Block, Layer
from megarl.models.blocks.mlp import MLP
from megarl.models.blocks.norms import InputNorm
from megarl.models.blocks.residual import NormedResidual
from megarl.models.families import UNIMPLEMENTED, not_implemented
from megarl.models.family import Json
from megarl.models.spec import ModelSpec

_GELU = "gelu_pytorch_tanh"


class Gemma3Text(Alternating):
    """Norms that multiply by 1 + their weight, before and after each branch, and a GELU gate."""

    architecture = "Gemma3ForCausalLM"
    usual_theta = 1_000_000
    defaults: ClassVar[Json] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": _GELU,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_local_base_freq": 10_000,
    }
    unimplemented = (*UNIMPLEMENTED, "attention_bias", "use_bidirectional_attention")

    def check(self, config: Json) -> None:
        super().check(config | {"hidden_act": None})  # which transformers doesn't read here
        if config["hidden_activation"] != _GELU:
            raise not_implemented("hidden_activation", config["hidden_activation"])

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        return replace(
            spec,
            qk_norm=True,
            zero_centered_norms=True,
            embedding_scale=spec.hidden**0.5,
            rounds_embedding_scale=True,
            attention_scale=int(config["query_pre_attn_scalar"]) ** -0.5,
        )

    def period(self, config: Json) -> int:
        return int(config["sliding_window_pattern"])

    def sliding_theta(self, config: Json) -> float:
        return float(config["rope_local_base_freq"])

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        return (
            InputNorm("attention", "input_layernorm", spec.hidden),
            self.attention(spec, index),
            self.query_key_norms(spec),
            NormedResidual("attention", "post_attention_layernorm", spec.hidden),
            InputNorm("mlp", "pre_feedforward_layernorm", spec.hidden),
            self.mlp(spec, index),
            NormedResidual("mlp", "post_feedforward_layernorm", spec.hidden),
        )

    def mlp(self, spec: ModelSpec, index: int) -> Block:
        return MLP(spec.hidden, spec.ffn, activation="gelu_tanh")

    def engine_config(self, spec: ModelSpec) -> Json:
        assert spec.attention_scale is not None
        return super().engine_config(spec) | {
            "model_type": "gemma3_text",
            "architectures": [Gemma3Text.architecture],
            "query_pre_attn_scalar": round(spec.attention_scale**-2),
        }


FAMILY = Gemma3Text()
