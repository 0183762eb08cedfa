"""A model's config.json, reduced to the fields that decide its maths."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megarl.errors import InputError
from megarl.models.rope import Rope

# The architecture of each model_type, and what transformers assumes where the file is silent.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", {"max_position_embeddings": 32768, "sliding_window": 4096}),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
    ),
}
# Fields that change the maths when they are set.
_UNIMPLEMENTED = (
    *("num_experts", "num_local_experts", "n_routed_experts", "quantization_config"),
    *("attention_dropout", "mlp_bias", "rope_interleaved", "use_mrope", "no_rope_layers"),
    *("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"),
)


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    output_bias: bool  # on attention's output projection
    qk_norm: bool
    rope: Rope
    values: bool = False  # a critic: a value head stands in for the output layer

    def as_critic(self) -> "ModelSpec":
        return replace(self, tied=False, values=True)

    @property
    def layer_parameters(self) -> int:
        """Of one layer's matrices."""
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.ffn)

    def flops(self, tokens: int, scored: int) -> float:
        """Of a forward pass over one sequence, with the head on `scored` of its tokens."""
        attention = 2 * self.heads * self.head_dim * tokens**2
        layer = 2 * self.layer_parameters * tokens + attention
        outputs = 1 if self.values else self.vocab
        return float(self.layers * layer + 2 * self.hidden * outputs * scored)

    def engine_config(self) -> dict[str, Any]:
        """A config.json that says this and no more, so an engine can't read it differently."""
        return {
            "model_type": self.family,
            "architectures": [_FAMILIES[self.family][0]],
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tied,
            "attention_bias": self.output_bias,
            "sliding_window": None,
            "max_position_embeddings": self.rope.max_positions,
            "rope_parameters": {
                "rope_type": self.rope.kind,
                "rope_theta": self.rope.theta,
                **self.rope.scaling,
            },
        }


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read ({error}). Copy or download it again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object. Copy or download it again.")
    return values


def read_spec(folder: Path, max_tokens: int) -> ModelSpec:
    """The model in `folder`, which must be one that we compute exactly up to `max_tokens`."""
    path = folder / "config.json"
    config = read_json(path)
    try:
        return _parse(config, max_tokens)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} has a malformed field ({error}). Correct it.") from None


def _parse(config: dict[str, Any], max_tokens: int) -> ModelSpec:
    advice = "Use a dense, unquantised Llama, Mistral, Qwen2 or Qwen3 model."
    for name in _UNIMPLEMENTED:
        if config.get(name):
            raise InputError(f"{name}={config[name]} is not implemented. {advice}")
    family = config["model_type"]
    if family not in _FAMILIES:
        raise InputError(f"model_type={family} is not implemented. {advice}")
    architecture, defaults = _FAMILIES[family]
    config = defaults | config
    for name, allowed in (
        ("architectures", [architecture]),
        ("hidden_act", "silu"),
        ("is_causal", True),
        ("attention_bias", family != "qwen3" and config.get("attention_bias")),
    ):
        if config.get(name) not in (None, allowed):
            raise InputError(f"{name}={config[name]} is not implemented. {advice}")

    rope = Rope.from_config(config, int(config["max_position_embeddings"]))
    for name, limit in [
        *_attention_limits(config),
        ("max_position_embeddings", rope.max_positions),
    ]:
        if max_tokens > limit:
            raise InputError(
                f"{name} limits sequences to {limit} tokens, and this run allows {max_tokens}. "
                "Lower data.max_prompt_tokens or rollout.max_response_tokens."
            )
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    kv_heads = int(config.get("num_key_value_heads") or heads)
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads={kv_heads} must divide the {heads} heads.")
    biased = family == "llama" and bool(config.get("attention_bias"))
    return ModelSpec(
        family=family,
        layers=int(config["num_hidden_layers"]),
        hidden=hidden,
        ffn=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=int(config.get("head_dim") or hidden // heads),
        vocab=int(config["vocab_size"]),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        tied=bool(config.get("tie_word_embeddings")),
        qkv_bias=biased or family == "qwen2",
        output_bias=biased,
        qk_norm=family == "qwen3",
        rope=rope,
    )


def _attention_limits(config: dict[str, Any]) -> list[tuple[str, int]]:
    """Fields that equal plain causal attention only up to some length."""
    limits = []
    if config.get("layer_types"):
        if other := set(config["layer_types"]) - {"full_attention", "sliding_attention"}:
            raise InputError(f"layer_types with {min(other)} is not implemented.")
        slides = "sliding_attention" in config["layer_types"]
    else:
        slides = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    active = config["model_type"] == "mistral" or (config.get("use_sliding_window") and slides)
    if active and config.get("sliding_window"):
        limits.append(("sliding_window (not implemented)", config["sliding_window"]))
    if chunks := config.get("dual_chunk_attention_config"):
        size = chunks["chunk_size"] - chunks.get("local_size", 0)
        size = min(size, chunks.get("original_max_position_embeddings") or size)
        limits.append(("dual_chunk_attention_config (not implemented)", size))
    return limits
