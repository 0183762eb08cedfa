"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block
from megarl.models.blocks.mlp import MLP
from megarl.models.families import UNIMPLEMENTED
from megarl.models.family import Family, Json, with_window
from megarl.models.spec import ModelSpec

_ORIGINAL = "original_max_position_embeddings"


class Phi3(Family):
    """The files join each branch's input projections, and any window is on every layer."""

    architecture = "Phi3ForCausalLM"
    usual_rotary_share = 1.0
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 4096,
        _ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
    }
    unimplemented = (*UNIMPLEMENTED, "attention_bias")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if spec.rope.kind not in ("default", "longrope"):
            raise InputError(f"RoPE of type {spec.rope.kind} is not implemented for phi3.")
        return with_window(spec, config | {"layer_types": None}, usual_layers=range(spec.layers))

    def attention(self, spec: ModelSpec, index: int) -> Attention:
        return replace(super().attention(spec, index), joined=True)

    def mlp(self, spec: ModelSpec, index: int) -> Block:
        return MLP(spec.hidden, spec.ffn, joined=True)

    def engine_config(self, spec: ModelSpec) -> Json:
        config = super().engine_config(spec)
        config["rope_parameters"]["partial_rotary_factor"] = spec.rotary_share
        config[_ORIGINAL] = spec.rope.scaling.get(_ORIGINAL, spec.rope.max_positions)
        config["pad_token_id"] = None  # the usual one may lie outside the vocabulary
        return config


FAMILY = Phi3()
