"""Gemma 3 from 4B, as a text model."""

from megarl.models.families.gemma3_text import Gemma3Text
from megarl.models.table import HEAD

_TOWER = ("vision_tower.", "multi_modal_projector.")


class Gemma3(Gemma3Text):
    """Its vision tower is neither run nor trained, and goes into exports as it is."""

    architecture = "Gemma3ForConditionalGeneration"
    # The released files have the first. Versions of transformers have saved the others.
    text_prefixes = ("language_model.model.", "model.language_model.", "language_model.")
    carried_prefixes = (*_TOWER, *(f"model.{prefix}" for prefix in _TOWER))

    def file_names(self, tensor: str) -> list[str]:
        return [f"language_model.{HEAD}", HEAD] if tensor == HEAD else super().file_names(tensor)


FAMILY = Gemma3()
