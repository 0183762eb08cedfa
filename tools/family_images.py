"""The processors of family_workload.py's models that see images. Their tokens are bytes."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CHAT = ["<|im_start|>", "<|im_end|>"]
_QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>"]
END_ID = 257
IMAGE_ID = 258
QWEN_IDS = {
    "image_token_id": IMAGE_ID,
    "vision_start_token_id": 259,
    "vision_end_token_id": 260,
    "video_token_id": 261,
}
_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


def write_processor(folder: Path, config: dict[str, Any]) -> None:
    """A tokenizer, a chat template and an image processor for the model of `config`."""
    tower = config["vision_config"]
    if config["model_type"].startswith("qwen"):
        tokens = _QWEN
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        sizes = {"min_pixels": 64**2, "max_pixels": 256**2, "patch_size": tower["patch_size"]}
        sizes["image_processor_type"] = "Qwen2VLImageProcessor"
    else:
        tokens = _SMOL
        image = "<image>"
        edge = {"longest_edge": tower["image_size"]}
        sizes = {"size": edge, "max_image_size": edge, "do_image_splitting": False}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CHAT + tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {"eos_token": _CHAT[1]},
        "chat_template.json": {"chat_template": _TEMPLATE.replace("IMAGE", image)},
        "preprocessor_config.json": sizes,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
