"""SmolLM3."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.families import unimplemented_but
from megarl.models.families.llama import Llama
from megarl.models.family import SLIDING, Json
from megarl.models.spec import ModelSpec


class SmolLM3(Llama):
    """A Llama in which some layers have no RoPE."""

    architecture = "SmolLM3ForCausalLM"
    usual_theta = 2_000_000
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    }
    unimplemented = (*unimplemented_but("no_rope_layers"), "use_sliding_window")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if SLIDING in (config.get("layer_types") or ()):
            raise InputError(f"layer_types with {SLIDING} is not implemented for smollm3.")
        has_rope = config.get("no_rope_layers")  # despite its name
        if has_rope is None:
            has_rope = [(i + 1) % config["no_rope_layer_interval"] for i in range(spec.layers)]
        if len(has_rope) < spec.layers:
            raise InputError(f"no_rope_layers must have an entry for each of {spec.layers} layers.")
        without = tuple(index for index in range(spec.layers) if not has_rope[index])
        return replace(spec, layers_without_rope=without)

    def attention(self, spec: ModelSpec, index: int) -> Attention:
        attention = super().attention(spec, index)
        return replace(attention, rope="none") if index in spec.layers_without_rope else attention

    def engine_config(self, spec: ModelSpec) -> Json:
        has_rope = [int(index not in spec.layers_without_rope) for index in range(spec.layers)]
        # Its usual padding token may lie outside the vocabulary.
        return super().engine_config(spec) | {"no_rope_layers": has_rope, "pad_token_id": None}

    def vllm_config(self, spec: ModelSpec) -> Json:
        """A Llama, from whose layers `engines/vllm_rope.py` takes RoPE."""
        llama = {"model_type": "llama", "architectures": [Llama.architecture]}
        return super().vllm_config(spec) | llama


FAMILY = SmolLM3()
