"""The language model of dense Qwen3.5, in a folder of its own."""

from typing import ClassVar

from megarl.models.family import Json
from megarl.models.hybrid import Hybrid
from megarl.models.spec import ModelSpec

_MROPE = ("mrope_section", "mrope_interleaved")


class Qwen35Text(Hybrid):
    """Delta nets and gated attention, with a dense MLP."""

    architecture = "Qwen3_5ForCausalLM"
    # The model_type and the class of the model with a tower, and those of its language model.
    whole_model: ClassVar[tuple[str, str]] = ("qwen3_5", "Qwen3_5ForConditionalGeneration")
    text_model: ClassVar[tuple[str, str]] = ("qwen3_5_text", architecture)
    text_prefixes: ClassVar[tuple[str, ...]] = ("model.", "model.language_model.")
    vllm_prefix = "language_model."
    defaults = Hybrid.defaults | {"num_key_value_heads": 4}

    def parse(self, config: Json) -> ModelSpec:
        """For text, M-RoPE is plain RoPE."""
        ropes = {
            name: {key: value for key, value in config[name].items() if key not in _MROPE}
            for name in ("rope_parameters", "rope_scaling")
            if config.get(name)
        }
        return super().parse(config | ropes)

    def engine_config(self, spec: ModelSpec) -> Json:
        model_type, architecture = self.text_model
        names = {"model_type": model_type, "architectures": [architecture]}
        return super().engine_config(spec) | names

    def vllm_config(self, spec: ModelSpec) -> Json:
        """vLLM has only the model with a tower, which `language_model_only` leaves out."""
        model_type, architecture = self.whole_model
        return {
            "model_type": model_type,
            "architectures": [architecture],
            "tie_word_embeddings": spec.tied,
            "text_config": super().vllm_config(spec),
        }


FAMILY = Qwen35Text()
