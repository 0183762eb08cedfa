"""What Qwen3-Next and Qwen3.5 have in common."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block, Layer
from megarl.models.blocks.delta_net import DeltaHeads, DeltaNet
from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.blocks.norms import HeadNorms
from megarl.models.families import not_implemented
from megarl.models.family import FULL, Family, Json
from megarl.models.spec import ModelSpec

LINEAR = "linear_attention"
# config.json's name for each field of DeltaHeads.
_HEAD_FIELDS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


class Hybrid(Family):
    """Most layers are gated delta nets, and the others gated attention. Norms use 1 + weight."""

    defaults: ClassVar[Json] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    unimplemented = (*Family.unimplemented, "attention_bias", "use_sliding_window", "layer_scale")
    usual_rotary_share = 0.25
    carried_prefixes: ClassVar[tuple[str, ...]] = ("mtp.",)
    # A burst runs on past a stop token, and a state can't be wound back.
    bursts = False
    interleaved: ClassVar[bool] = False  # see DeltaNet

    def check(self, config: Json) -> None:
        super().check(config | {"layer_types": None})
        for kind in config.get("layer_types") or ():
            if kind not in (FULL, LINEAR):
                raise InputError(f"layer_types with {kind} is not implemented.")
        implemented: Json = {"attn_output_gate": [True], "output_gate_type": ["silu", "swish"]}
        for name, values in implemented.items():
            if config.get(name) not in (None, *values):
                raise not_implemented(name, config[name])

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        return replace(
            spec,
            qk_norm=True,
            zero_centered_norms=True,
            delta_heads=_delta_heads(config),
            delta_layers=_delta_layers(config, spec.layers),
        )

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        blocks = super().layer(spec, index)
        if index not in spec.delta_layers:
            return blocks
        delta_net = DeltaNet(spec.hidden, delta_heads_of(spec), self.interleaved)
        kept: list[Block] = [block for block in blocks if not isinstance(block, HeadNorms)]
        return tuple(delta_net if isinstance(block, Attention) else block for block in kept)

    def attention(self, spec: ModelSpec, index: int) -> Attention:
        return GatedAttention(**vars(super().attention(spec, index)))

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        heads = delta_heads_of(spec)
        config |= {name: getattr(heads, field) for field, name in _HEAD_FIELDS.items()}
        layers = range(spec.layers)
        config["layer_types"] = [LINEAR if i in spec.delta_layers else FULL for i in layers]
        config["partial_rotary_factor"] = spec.rotary_share
        config["rope_parameters"]["partial_rotary_factor"] = spec.rotary_share
        return config


def delta_heads_of(spec: ModelSpec) -> DeltaHeads:
    assert spec.delta_heads is not None, f"a {spec.family} model has no delta nets"
    return spec.delta_heads


def _delta_heads(config: Json) -> DeltaHeads:
    for name in _HEAD_FIELDS.values():
        if config[name] < 1:
            raise InputError(f"{name}={config[name]} must be positive.")
    heads = DeltaHeads(**{field: int(config[name]) for field, name in _HEAD_FIELDS.items()})
    if heads.value_heads % heads.key_heads:
        raise InputError(
            f"linear_num_key_heads={heads.key_heads} must divide the {heads.value_heads} "
            "value heads."
        )
    return heads


def _delta_layers(config: Json, layers: int) -> tuple[int, ...]:
    interval = config["full_attention_interval"]
    kinds = config.get("layer_types")
    kinds = kinds or [LINEAR if (index + 1) % interval else FULL for index in range(layers)]
    if len(kinds) != layers:
        raise InputError(
            f"layer_types has {len(kinds)} entries, and num_hidden_layers is {layers}. "
            "List one for each layer."
        )
    if FULL not in kinds:
        raise InputError(f"a model without a {FULL} layer is not implemented.")
    return tuple(index for index, kind in enumerate(kinds) if kind == LINEAR)
