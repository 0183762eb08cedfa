"""Qwen2.5-VL."""

from megarl.models.families.qwen2 import Qwen2
from megarl.models.towers import Qwen25Tower
from megarl.models.vision_family import VisionFamily


class Qwen25Vl(VisionFamily, Qwen2):
    """Qwen2 with M-RoPE. The released files are older than transformers' names."""

    architecture = "Qwen2_5_VLForConditionalGeneration"
    tower_class = Qwen25Tower
    text_type = "qwen2_5_vl_text"
    text_prefixes = ("model.", "model.language_model.")
    usual_theta = 1_000_000
    usual_sections = (16, 24, 24)
    defaults = Qwen2.defaults | {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_window_layers": 80,
    }
    unimplemented = (*Qwen2.unimplemented, "use_sliding_window")

    def file_names(self, tensor: str) -> list[str]:
        if tensor.startswith("model.visual."):
            return [tensor.removeprefix("model."), tensor]
        return super().file_names(tensor)


FAMILY = Qwen25Vl()
