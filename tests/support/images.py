"""Small random models that see images, and pictures for them."""

import io
import json

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer as Pipeline
from tokenizers import decoders, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from megarl.config.data import Data
from megarl.data.image import Image
from megarl.data.sample import Key, Sample, spans_of
from megarl.data.tokenizer import Tokenizer

_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_TILE_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", *_TILE_TAGS]
IMAGE_TOKEN = 258  # after the bytes, <|im_start|> and <|im_end|>
VOCAB = 267
# Like SmolVLM2's, it takes a message's text only as a part.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {
    "num_hidden_layers": 4,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_QWEN = {
    "image_token_id": IMAGE_TOKEN,
    "vision_start_token_id": 259,
    "vision_end_token_id": 260,
    "video_token_id": 261,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 48,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN3_TEXT = _TEXT | {
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
_QWEN35_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN35_TEXT = _QWEN3_TEXT | {
    "rms_norm_eps": 1e-3,  # a head whose output is nearly 0 would magnify float32's rounding
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SMOL = {
    "image_token_id": IMAGE_TOKEN,
    "scale_factor": 2,
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": {
        "num_hidden_layers": 2,
        "hidden_size": 16,
        "intermediate_size": 20,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    },
}
SEEING = {
    # Flat, as the released files are.
    "qwen2_5_vl": _TEXT
    | _QWEN
    | {
        "rope_theta": 50.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]},
        "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN
    | {"tie_word_embeddings": True, "text_config": _QWEN3_TEXT, "vision_config": _QWEN3_TOWER},
    "qwen3_vl_moe": _QWEN | {"text_config": _QWEN3_TEXT | _EXPERTS, "vision_config": _QWEN3_TOWER},
    "qwen3_5": _QWEN | {"text_config": _QWEN35_TEXT, "vision_config": _QWEN35_TOWER},
    "qwen3_5_moe": _QWEN
    | {
        "text_config": _QWEN35_TEXT | _EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": _QWEN35_TOWER,
    },
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
}


def write_folder(folder, model_type):
    """All of a model's folder but its weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SEEING[model_type] | {"model_type": model_type}))
    _write_processor(folder, is_qwen=model_type.startswith("qwen"))
    return folder


def write_seeing(folder, model_type, seed=0):
    """A model's whole folder. Every tensor is random."""
    write_folder(folder, model_type)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in model.named_parameters():
            spread = 0.2 if p.ndim == 1 else (p.shape[-1] if p.ndim == 3 else p[0].numel()) ** -0.5
            usual = p.clone() if p.ndim == 1 and name.endswith("weight") else 0  # a norm's 1, or 0
            p.copy_(torch.randn(p.shape, generator=random) * spread + usual)
    model.save_pretrained(folder)
    if model_type == "qwen3_vl_moe":  # as in the releases
        tensors = {name: p.detach() for name, p in model.named_parameters()}
        tensors |= {name: p.mT.contiguous() for name, p in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_folder(folder, model_type)  # with config.json as it is spelt here


def _write_processor(folder, is_qwen):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pipeline = Pipeline(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    own = _QWEN_TOKENS if is_qwen else _SMOL_TOKENS
    pipeline.add_special_tokens(["<|im_start|>", "<|im_end|>", *own])
    pipeline.save(str(folder / "tokenizer.json"))
    image = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>"
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    if is_qwen:
        sizes = {"min_pixels": 64, "max_pixels": 1024, "patch_size": 4}
    files = {
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
        "chat_template.json": {"chat_template": _TEMPLATE.replace("IMAGE", image)},
        "preprocessor_config.json": sizes,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def picture(width, height, seed=0, kind="PNG"):
    """A file of noise."""
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(values).save(file, kind)
    return file.getvalue()


def image_inputs(model, sample):
    """transformers' own arguments for a sample's images, from the processor in its folder."""
    if not sample.images:
        return {}
    is_qwen = model.config.model_type.startswith("qwen")
    kind = transformers.Qwen2VLImageProcessorPil if is_qwen else Idefics3ImageProcessorPil
    processor = kind.from_pretrained(model.config.name_or_path)
    pictures = [PIL.Image.open(io.BytesIO(image.image.content)) for image in sample.images]
    inputs = dict(processor(pictures, return_tensors="pt"))
    if is_qwen:
        ids = np.concatenate([sample.prompt_ids, sample.response_ids])
        inputs["mm_token_type_ids"] = torch.tensor(ids == IMAGE_TOKEN)[None].int()
    return inputs


def seeing_samples(folder):
    """Groups with one image, with the same ids and another image, with two images, and with none.

    In the first group a later image is inserted into one response, as by a tool.
    """
    tokenizer = Tokenizer(folder)
    random = np.random.default_rng(0)

    def text(length):
        return random.integers(256, size=length).tolist()

    def placed(ids, *pictures):
        return tokenizer.place_images(ids, [Image(each) for each in pictures], Data())

    first, second, tall = picture(40, 24, 1), picture(40, 24, 2), picture(10, 30, 3)
    start = [*text(3), IMAGE_TOKEN, *text(2)]
    prompts = [
        (*placed(start, first), [1, 9, 4]),
        (*placed(start, second), [7, 2]),
        (*placed([*text(1), IMAGE_TOKEN, *text(1), IMAGE_TOKEN, *text(2)], tall, first), [5, 3]),
        (text(4), (), [6, 11]),
    ]
    samples = []
    for group, (prompt, images, lengths) in enumerate(prompts):
        for member, length in enumerate(lengths):
            response = text(length)
            mask = [True] * length
            own = images
            if (group, member) == (0, 1):
                inserted, (later,) = placed([*text(1), IMAGE_TOKEN, *text(1)], tall)
                own = (*images, later.shifted(len(prompt) + 4))
                response[4:4] = inserted
                mask[4:4] = [False] * len(inserted)
            ids = np.array(prompt, np.int32), np.array(response, np.int32)
            blank = np.zeros(length, np.float32), np.zeros(length, np.int32)
            sample = Sample(Key(group, member), *ids, *blank, "stop", float(random.normal()))
            sample.spans = spans_of(mask)
            sample.images = own
            samples.append(sample)
    return samples
