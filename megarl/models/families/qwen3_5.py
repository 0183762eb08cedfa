"""Dense Qwen3.5, as it is released: with a vision tower."""

from megarl.models.families.qwen3_5_text import Qwen35Text


class Qwen35(Qwen35Text):
    """The language model's settings are in text_config, and its tensors beside the tower's."""

    architecture = "Qwen3_5ForConditionalGeneration"
    text_prefixes = ("model.language_model.",)
    carried_prefixes = ("model.visual.", "mtp.")


FAMILY = Qwen35()
