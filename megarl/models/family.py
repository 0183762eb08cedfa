"""What model families have in common: a Llama without biases. A family overrides what differs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block, Layer
from megarl.models.blocks.mlp import MLP
from megarl.models.blocks.norms import HeadNorms, InputNorm
from megarl.models.blocks.residual import Residual
from megarl.models.families import UNIMPLEMENTED, not_implemented, refuse_fields
from megarl.models.fp8_files import block_shape
from megarl.models.rope import Rope, rotary_share, yarn_amplitude
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights

Json = dict[str, Any]
FULL = "full_attention"
SLIDING = "sliding_attention"
_IN_LANGUAGE_MODEL = re.compile(r"model\.((?:embed_tokens|layers|norm)\..*)")
# Fields of a config.json that count for more than those of its text_config.
_OUTER_FIELDS = ("model_type", "tie_word_embeddings")


class Family:
    """One model_type: how its config.json is read and written, and what its layers are made of."""

    architecture: ClassVar[str]
    # What transformers assumes where config.json is silent.
    defaults: ClassVar[Json]
    # Fields that are refused when they are set.
    unimplemented: ClassVar[tuple[str, ...]] = UNIMPLEMENTED
    usual_theta: ClassVar[float] = 10_000
    # The share of a head that RoPE turns. None: transformers turns all of it, whatever is set.
    usual_rotary_share: ClassVar[float | None] = None
    # Whether the fast engine can decode it in bursts. If not, vLLM runs it through its public API.
    bursts: ClassVar[bool] = True
    # Where vLLM's class keeps the language model, if it has only the model with a tower.
    vllm_prefix: ClassVar[str] = ""
    # What the files have for the `model.` of the language model's tensors. Exports use the first.
    text_prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    # Whether its files, transformers and vLLM keep experts as `transposed_stacks.py` describes.
    transposed_stacks: ClassVar[bool] = False
    # Whether only its exports have such stacks, in which the gate's outputs all come first.
    exports_stacks: ClassVar[bool] = False
    # How the names begin of the tensors that aren't trained, and that an export must still hold.
    carried_prefixes: ClassVar[tuple[str, ...]] = ()

    def read(self, config: Json, max_tokens: int) -> ModelSpec:
        """The spec of a config.json. Refuses what we can't compute exactly up to `max_tokens`."""
        config = self.defaults | _with_text_config(config)
        if self.widens(config):
            del config["quantization_config"]
        self.check(config)
        spec = self.parse(config)
        _check_factors(spec)
        for name, limit in _length_limits(config, spec):
            if max_tokens > limit:
                raise InputError(
                    f"{name} limits sequences to {limit} tokens, and this run allows {max_tokens}. "
                    "Lower data.max_prompt_tokens or rollout.max_response_tokens."
                )
        return replace(spec, rope=spec.rope.up_to(max_tokens))

    def widens(self, config: Json) -> bool:
        """Whether the files are quantised in a way that loading undoes."""
        return block_shape(config) is not None

    def check(self, config: Json) -> None:
        """Refuses the fields that would change the maths and that `parse` doesn't read."""
        refuse_fields(config, self.unimplemented)
        implemented = {
            "architectures": [self.architecture],
            "hidden_act": "silu",
            "is_causal": True,
        }
        for name, value in implemented.items():
            if config.get(name) not in (None, value):
                raise not_implemented(name, config[name])
        for kind in config.get("layer_types") or ():
            if kind not in (FULL, SLIDING):
                raise InputError(f"layer_types with {kind} is not implemented.")

    def parse(self, config: Json) -> ModelSpec:
        """The spec of a config that has passed `check`, and has the defaults filled in."""
        hidden = int(config["hidden_size"])
        heads = int(config["num_attention_heads"])
        kv_heads = int(config.get("num_key_value_heads") or heads)
        if heads % kv_heads:
            raise InputError(f"num_key_value_heads={kv_heads} must divide the {heads} heads.")
        head_dim = int(config.get("head_dim") or hidden // heads)
        return ModelSpec(
            family=config["model_type"],
            layers=int(config["num_hidden_layers"]),
            hidden=hidden,
            ffn=int(config["intermediate_size"]),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab=int(config["vocab_size"]),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            tied=bool(config.get("tie_word_embeddings")),
            qkv_bias=False,
            output_bias=False,
            qk_norm=False,
            rope=Rope.from_config(config, int(config["max_position_embeddings"]), self.usual_theta),
            rotary_share=self._rotary_share(config, head_dim),
        )

    def _rotary_share(self, config: Json, head_dim: int) -> float:
        share = rotary_share(config)
        if self.usual_rotary_share is None:
            if share not in (None, 1):
                raise InputError("partial_rotary_factor is not implemented.")
            return 1.0
        if share is None:
            share = self.usual_rotary_share
        if not 0 < share <= 1 or head_dim * share % 2:
            raise InputError(
                f"partial_rotary_factor={share} must give an even number of a head's "
                f"{head_dim} channels."
            )
        return share

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        """The blocks of one layer, in the order of the forward pass."""
        blocks: list[Block] = [
            InputNorm("attention", "input_layernorm", spec.hidden),
            self.attention(spec, index),
        ]
        if spec.qk_norm:
            blocks.append(self.query_key_norms(spec))
        return (
            *blocks,
            Residual("attention", spec.residual_scale),
            InputNorm("mlp", "post_attention_layernorm", spec.hidden),
            self.mlp(spec, index),
            Residual("mlp", spec.residual_scale),
        )

    def attention(self, spec: ModelSpec, index: int) -> Attention:
        return Attention(
            hidden=spec.hidden,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            qkv_bias=spec.qkv_bias,
            output_bias=spec.output_bias,
            scale=spec.attention_scale,
            window=spec.windows[index],
        )

    def query_key_norms(self, spec: ModelSpec) -> Block:
        return HeadNorms(spec.heads, spec.kv_heads, spec.head_dim)

    def mlp(self, spec: ModelSpec, index: int) -> Block:
        return MLP(spec.hidden, spec.ffn)

    def file_names(self, tensor: str) -> list[str]:
        """What the files may call a tensor of the table, which has a text-only folder's names."""
        inside = _IN_LANGUAGE_MODEL.fullmatch(tensor)
        return [prefix + inside[1] for prefix in self.text_prefixes] if inside else [tensor]

    def unpacked(self, spec: ModelSpec, tensors: StoredWeights) -> StoredWeights:
        """The files' tensors, with any that are stored in another form as the table has them."""
        return tensors

    def is_carried(self, spec: ModelSpec, tensor: str) -> bool:
        """Whether a tensor of the files that isn't in the table goes into the export as it is."""
        return tensor.startswith(self.carried_prefixes)

    def is_unused(self, spec: ModelSpec, tensor: str) -> bool:
        """Whether the files may hold this tensor, though it is no part of the model."""
        return tensor.endswith("rotary_emb.inv_freq")

    def engine_config(self, spec: ModelSpec) -> Json:
        """A config.json that says `spec` and no more, so an engine can't read it differently."""
        config = {
            "model_type": spec.family,
            "architectures": [self.architecture],
            "num_hidden_layers": spec.layers,
            "hidden_size": spec.hidden,
            "intermediate_size": spec.ffn,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "vocab_size": spec.vocab,
            "rms_norm_eps": spec.norm_eps,
            "tie_word_embeddings": spec.tied,
            "attention_bias": spec.output_bias,
            "sliding_window": None,
            "max_position_embeddings": spec.rope.max_positions,
            "rope_parameters": spec.rope.parameters(),
        }
        if any(spec.windows):
            config["sliding_window"] = spec.window
            config["layer_types"] = [SLIDING if window else FULL for window in spec.windows]
        return config

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        """The fields that vLLM's class never reads, and whether `spec` differs from its values."""
        return {}

    def vllm_config(self, spec: ModelSpec) -> Json:
        """`engine_config`, corrected where vLLM reads it differently from transformers."""
        config = self.engine_config(spec)
        rope = config["rope_parameters"].get(FULL, config["rope_parameters"])
        if spec.rope.kind == "yarn":  # vLLM ignores attention_factor, and has a multiplier instead
            usual = yarn_amplitude(spec.rope.scaling["factor"])
            rope["attn_factor"] = spec.rope.amplitude / usual
        if spec.rope.kind == "longrope":
            rope["short_mscale"] = spec.rope.amplitude
            rope["long_mscale"] = spec.rope.amplitude
        return config


def with_window(spec: ModelSpec, config: Json, usual_layers: Sequence[int]) -> ModelSpec:
    """`spec` with the config's window on `usual_layers`, or on those that layer_types names."""
    window = config.get("sliding_window")
    kinds = config.get("layer_types")
    if kinds:
        sliding = tuple(index for index, kind in enumerate(kinds) if kind == SLIDING)
    else:
        sliding = tuple(usual_layers)
    if not window or not sliding:
        return spec
    if window != int(window) or window < 1:
        raise InputError(f"sliding_window={window!r} must be a positive number of tokens, or null.")
    if kinds and len(kinds) != spec.layers:
        raise InputError(
            f"layer_types has {len(kinds)} entries, and num_hidden_layers is {spec.layers}. "
            "List one for each layer."
        )
    return replace(spec, window=int(window), sliding_layers=sliding)


def _with_text_config(config: Json) -> Json:
    """A config.json with the fields of its text_config, if it has one, at the top."""
    text = config.get("text_config") or {}
    outer = {name: config[name] for name in _OUTER_FIELDS if config.get(name) is not None}
    return config | text | outer | {"architectures": config.get("architectures")}


def _check_factors(spec: ModelSpec) -> None:
    pairs = int(spec.head_dim * spec.rotary_share) // 2
    for name in ("short_factor", "long_factor"):
        if spec.rope.kind == "longrope" and len(spec.rope.scaling[name]) != pairs:
            raise InputError(f"RoPE's {name} must list {pairs} numbers, one for each pair.")


def _length_limits(config: Json, spec: ModelSpec) -> Iterator[tuple[str, int]]:
    """The fields that bound a sequence's length, and their bounds."""
    chunks = config.get("dual_chunk_attention_config")
    if chunks:  # within one chunk it equals plain attention
        size = chunks["chunk_size"] - chunks.get("local_size", 0)
        size = min(size, chunks.get("original_max_position_embeddings") or size)
        yield "dual_chunk_attention_config (not implemented)", size
    yield "max_position_embeddings", spec.rope.max_positions
