"""Qwen3.5 with experts, as it is released: with a vision tower."""

from megarl.models.families.qwen3_5 import Qwen35
from megarl.models.families.qwen3_5_moe_text import Qwen35MoeText


class Qwen35Moe(Qwen35, Qwen35MoeText):
    """The files of dense Qwen3.5, around the language model with experts."""

    architecture = "Qwen3_5MoeForConditionalGeneration"
    text_type = "qwen3_5_moe_text"


FAMILY = Qwen35Moe()
