"""Dense Qwen3-VL."""

from typing import ClassVar

from megarl.models.families.qwen3 import Qwen3
from megarl.models.towers import Qwen3Tower
from megarl.models.vision_family import VisionFamily


class Qwen3Vision(VisionFamily):
    """What Qwen3-VL and its mixtures share: the tower, and M-RoPE whose axes take turns."""

    tower_class = Qwen3Tower
    text_prefixes: ClassVar[tuple[str, ...]] = ("model.language_model.",)
    usual_theta: ClassVar[float] = 500_000
    usual_sections = (24, 20, 20)
    interleaves_sections = True


class Qwen3Vl(Qwen3Vision, Qwen3):
    """Qwen3, whose first layers each get more of the tower's outputs."""

    architecture = "Qwen3VLForConditionalGeneration"
    text_type = "qwen3_vl_text"
    defaults = Qwen3.defaults | {"num_key_value_heads": 32, "max_position_embeddings": 128_000}
    unimplemented = (*Qwen3.unimplemented, "use_sliding_window")


FAMILY = Qwen3Vl()
