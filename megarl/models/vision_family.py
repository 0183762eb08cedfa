"""What the families that see images have in common: a tower before a language model."""

import re
from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.family import Family, Json
from megarl.models.spec import ModelSpec
from megarl.models.towers import Tower

_ROPE_FIELDS = ("rope_scaling", "rope_parameters")
_IN_LANGUAGE_MODEL = re.compile(r"model\.(?=embed_tokens\.|layers\.|norm\.)")


class VisionFamily(Family):
    """Comes first among a family's bases, before the family of its language model."""

    tower_class: ClassVar[type[Tower]]
    text_type: ClassVar[str]  # the model_type of its text_config
    # What transformers has in memory for the `model.` of the language model's tensors.
    text_module: ClassVar[str] = "model.language_model."
    # M-RoPE's frequencies for time, row and column, where config.json is silent. None: plain RoPE.
    usual_sections: ClassVar[tuple[int, ...] | None] = None
    interleaves_sections: ClassVar[bool] = False
    bursts = False  # they pass plain ids and positions

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(_without_sections(config))
        axes: tuple[int, ...] = ()
        if self.usual_sections:
            rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
            pairs = int(spec.head_dim * spec.rotary_share) // 2
            axes = self._axes(rope.get("mrope_section") or self.usual_sections, pairs)
        tower = self.tower_class.read(config, spec.hidden, axes)
        if tower.deep_layers > spec.layers:
            raise InputError("deepstack_visual_indexes has more entries than the model has layers.")
        return replace(spec, tower=tower)

    def _axes(self, sections: tuple[int, ...], pairs: int) -> tuple[int, ...]:
        if len(sections) != 3 or sum(sections) != pairs:
            raise InputError(
                f"mrope_section={list(sections)} must be three numbers that add up to the "
                f"{pairs} pairs of channels that RoPE turns."
            )
        if self.interleaves_sections:
            return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))

    def memory_name(self, tensor: str) -> str:
        """transformers' name for a tensor of the table."""
        return _IN_LANGUAGE_MODEL.sub(self.text_module, tensor, count=1)

    def engine_config(self, spec: ModelSpec) -> Json:
        return self._nested(super().engine_config(spec), spec)

    def vllm_config(self, spec: ModelSpec) -> Json:
        if spec.rope.kind != "default":
            raise InputError(
                f"RoPE of type {spec.rope.kind} is not implemented in vLLM for a model that sees "
                "images. Remove it from config.json, or use rollout.engine=embedded."
            )
        config = self.engine_config(spec)
        config["text_config"]["head_dtype"] = "float32"  # some classes read only this section
        return config

    def _nested(self, text: Json, spec: ModelSpec) -> Json:
        """The whole config.json around that of the language model."""
        tower = spec.tower
        assert tower is not None
        text = text | {"model_type": self.text_type, "pad_token_id": None}
        del text["architectures"]
        if tower.axes:
            text["rope_parameters"] = text["rope_parameters"] | {
                "mrope_section": [tower.axes.count(axis) for axis in range(3)],
                **({"mrope_interleaved": True} if self.interleaves_sections else {}),
            }
        return tower.outer | {
            "model_type": spec.family,
            "architectures": [self.architecture],
            "tie_word_embeddings": spec.tied,
            "text_config": text,
            "vision_config": dict(tower.vision),
        }


def _without_sections(config: Json) -> Json:
    """The config with the RoPE that M-RoPE reduces to for text."""
    config = dict(config)
    for name in _ROPE_FIELDS:
        rope = config.get(name) or {}
        config[name] = {
            key: value for key, value in rope.items() if "mrope" not in key and value != "mrope"
        }
    return config
