"""SmolVLM and Idefics3."""

from megarl.models.families import not_implemented
from megarl.models.families.llama import Llama
from megarl.models.family import Json
from megarl.models.towers import Idefics3Tower
from megarl.models.vision_family import VisionFamily


class Idefics3(VisionFamily, Llama):
    """A Llama with plain positions, which reads an image as a row of tiles."""

    architecture = "Idefics3ForConditionalGeneration"
    tower_class = Idefics3Tower
    text_type = "llama"
    text_module = "model.text_model."
    text_prefixes = (text_module,)

    def check(self, config: Json) -> None:
        super().check(config)
        text_type = config["text_config"].get("model_type", self.text_type)
        if text_type != self.text_type:
            raise not_implemented("text_config.model_type", text_type)


FAMILY = Idefics3()
