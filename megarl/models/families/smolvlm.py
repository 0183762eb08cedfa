"""SmolVLM2."""

from megarl.models.families.idefics3 import Idefics3
from megarl.models.towers import SmolVlmTower


class SmolVlm(Idefics3):
    """Idefics3 under other names."""

    architecture = "SmolVLMForConditionalGeneration"
    tower_class = SmolVlmTower


FAMILY = SmolVlm()
