"""DeepSeek-V3 and R1, and Moonlight."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.block import Layer
from megarl.models.blocks.latent_attention import Latent, LatentAttention
from megarl.models.blocks.norms import InputNorm
from megarl.models.blocks.residual import Residual
from megarl.models.families import UNIMPLEMENTED, not_implemented
from megarl.models.family import Json
from megarl.models.rope import yarn_amplitude
from megarl.models.sigmoid_mixture import SigmoidMixture
from megarl.models.spec import ModelSpec

# transformers assumes these values, and vLLM must be told the first two.
_FIXED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "rope_interleave": True,
}


class DeepseekV3(SigmoidMixture):
    """Latent attention."""

    architecture = "DeepseekV3ForCausalLM"
    usual_count = 256
    defaults: ClassVar[Json] = _FIXED | {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    unimplemented = (*UNIMPLEMENTED, "attention_bias", "index_topk", "llama_4_scaling")
    bursts = False  # vLLM's kernels for latent attention plan each step on the host

    def check(self, config: Json) -> None:
        super().check(config)
        for name, value in _FIXED.items():
            if config[name] != value:
                raise not_implemented(name, config[name])

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config | {"head_dim": config["qk_rope_head_dim"]})
        if spec.kv_heads != spec.heads:
            raise InputError(f"num_key_value_heads must equal the {spec.heads} attention heads.")
        if spec.rope.kind not in ("default", "yarn"):
            raise InputError(f"RoPE of type {spec.rope.kind} is not implemented for deepseek_v3.")
        rope_settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
        latent = Latent(
            query_rank=int(config["q_lora_rank"] or 0),
            kv_rank=int(config["kv_lora_rank"]),
            plain_dim=int(config["qk_nope_head_dim"]),
            rotary_dim=spec.head_dim,
            value_dim=int(config["v_head_dim"]),
            yarn_weight=float(rope_settings.get("mscale_all_dim") or 0),
        )
        if latent.value_dim > latent.key_dim:
            raise InputError(
                f"v_head_dim={latent.value_dim}, wider than a key, is not implemented."
            )
        spec = replace(spec, latent=latent)
        return replace(spec, attention_scale=latent.key_dim**-0.5 * _yarn_gain(spec) ** 2)

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        return (
            InputNorm("attention", "input_layernorm", spec.hidden),
            LatentAttention(spec.hidden, spec.heads, _latent_of(spec), spec.attention_scale),
            Residual("attention"),
            InputNorm("mlp", "post_attention_layernorm", spec.hidden),
            self.mlp(spec, index),
            Residual("mlp"),
        )

    def engine_config(self, spec: ModelSpec) -> Json:
        latent = _latent_of(spec)
        config = super().engine_config(spec)
        if spec.rope.kind == "yarn":
            config["rope_parameters"]["mscale_all_dim"] = latent.yarn_weight
        return config | {
            **_FIXED,
            "q_lora_rank": latent.query_rank or None,
            "kv_lora_rank": latent.kv_rank,
            "qk_nope_head_dim": latent.plain_dim,
            "qk_rope_head_dim": latent.rotary_dim,
            "v_head_dim": latent.value_dim,
            "num_nextn_predict_layers": 0,
        }

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return super().ignored_by_vllm(spec) | {
            "truncate": not spec.rope.scaling.get("truncate", True)
        }

    def vllm_config(self, spec: ModelSpec) -> Json:
        config = super().vllm_config(spec)
        if spec.rope.kind == "yarn":  # vLLM divides RoPE's amplitude by it
            config["rope_parameters"]["attn_factor"] *= _yarn_gain(spec)
        return config | {"moe_router_dtype": "float32"}


def _latent_of(spec: ModelSpec) -> Latent:
    assert spec.latent is not None
    return spec.latent


def _yarn_gain(spec: ModelSpec) -> float:
    """What YaRN multiplies every channel of queries and keys by."""
    return yarn_amplitude(spec.rope.scaling.get("factor", 1.0), _latent_of(spec).yarn_weight)


FAMILY = DeepseekV3()
