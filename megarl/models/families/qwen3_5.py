"""Dense Qwen3.5, as it is released: with a vision tower."""

from megarl.models.families.qwen3_5_text import Qwen35Text
from megarl.models.families.qwen3_vl import Qwen3Vision
from megarl.models.towers import Qwen35Tower


class Qwen35(Qwen3Vision, Qwen35Text):
    """The language model's settings are in text_config, and its tensors beside the tower's."""

    architecture = "Qwen3_5ForConditionalGeneration"
    tower_class = Qwen35Tower
    text_type = "qwen3_5_text"
    vllm_prefix = ""
    usual_theta = Qwen35Text.usual_theta
    usual_sections = (11, 11, 10)


FAMILY = Qwen35()
