"""A few layers of each family at its released widths, with random weights, for bench_families.py.

The vocabulary is small, so that the head hardly counts, and windows are narrowed, so that
responses exceed them. A model that sees images has one in each prompt, and trains its tower.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from family_images import END_ID, IMAGE_ID, QWEN_IDS, write_processor
from safetensors.torch import save_file

from megarl.builtin.shapes import picture
from megarl.builtin.tiny_model import tiny_model
from megarl.models.families import family_named
from megarl.models.family import FULL, SLIDING
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.table import EMBEDDING, tensor_shapes

Json = dict[str, Any]
PROMPTS = 8
SAMPLES_PER_PROMPT = 8
PROMPT_TOKENS = 256
IMAGE_TOKENS = 88  # at most, with their markers
RESPONSE_TOKENS = 1216  # with a prompt, enough for bench_decode.py's sequences


def _sizes(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _yarn(factor: float, original: int, **more: object) -> Json:
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return {"rope_scaling": rope | more, "max_position_embeddings": int(factor * original)}


def _qwen_tower(hidden: int, ffn: int, patch: int, text_hidden: int, **more: object) -> Json:
    sizes = {"depth": 2, "hidden_size": hidden, "intermediate_size": ffn, "num_heads": 16}
    tower = sizes | {"patch_size": patch, "out_hidden_size": text_hidden} | more
    return QWEN_IDS | {"vision_config": tower}


_SHARED = {"vocab_size": 2048, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2}
# What isn't given has the family's default, which is the release's value.
MODELS: dict[str, Json] = {
    "Qwen3.5-4B": {"model_type": "qwen3_5_text", **_sizes(4, 2560, 9216, 16, 4)},
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        **_sizes(4, 2048, 512, 16, 2),
        "num_experts": 32,
    },
    "Qwen3-Next": {"model_type": "qwen3_next", **_sizes(4, 2048, 5120, 16, 2), "num_experts": 32},
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        **_sizes(2, 7168, 18432, 128, 128),
        **_yarn(40, 4096, mscale=1.0, mscale_all_dim=1.0),
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 3,
    },
    "Moonlight": {
        "model_type": "deepseek_v3",
        **_sizes(3, 2048, 11264, 16, 16),
        "rms_norm_eps": 1e-5,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        **_sizes(2, 2880, 2880, 64, 8),
        **_yarn(32, 4096, truncate=False),
        "num_local_experts": 8,
    },
    "Gemma-3-4B": {
        "model_type": "gemma3_text",
        **_sizes(3, 2560, 10240, 8, 4),
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 512,
        "sliding_window_pattern": 3,
    },
    "OLMo-2-7B": {
        "model_type": "olmo2",
        **_sizes(2, 4096, 11008, 32, 32),
        "max_position_embeddings": 4096,
    },
    "OLMo-3-7B": {
        "model_type": "olmo3",
        **_sizes(2, 4096, 11008, 32, 32),
        **_yarn(8, 8192),
        "sliding_window": 512,
        "layer_types": [SLIDING, FULL],
    },
    "SmolLM3-3B": {"model_type": "smollm3", **_sizes(4, 2048, 11008, 16, 4)},
    "Phi-4-mini": {
        "model_type": "phi3",
        **_sizes(3, 3072, 8192, 24, 8),
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48},
    },
    "Seed-OSS-36B": {"model_type": "seed_oss", **_sizes(2, 5120, 27648, 80, 8), "head_dim": 128},
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "text_config": {"model_type": "llama", **_sizes(8, 576, 1536, 9, 3)},
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
        "scale_factor": 4,
        "image_token_id": IMAGE_ID,
    },
    "SmolVLM-2.2B": {
        "model_type": "idefics3",
        "text_config": {"model_type": "llama", **_sizes(4, 2048, 8192, 32, 32)},
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_attention_heads": 16,
            "image_size": 384,
            "patch_size": 14,
        },
        "scale_factor": 3,
        "image_token_id": IMAGE_ID,
    },
    "Qwen2.5-VL-7B": {
        "model_type": "qwen2_5_vl",
        "text_config": _sizes(2, 3584, 18944, 28, 4),
        **_qwen_tower(1280, 3420, 14, 3584, fullatt_block_indexes=[1]),
    },
    "Qwen3-VL-2B": {
        "model_type": "qwen3_vl",
        "text_config": _sizes(4, 2048, 6144, 16, 8),
        **_qwen_tower(1024, 4096, 16, 2048, deepstack_visual_indexes=[0]),
    },
    "Qwen3-VL-30B-A3B": {
        "model_type": "qwen3_vl_moe",
        "text_config": {
            **_sizes(4, 2048, 6144, 32, 4),
            "head_dim": 128,
            "moe_intermediate_size": 768,
            "num_experts": 32,
            "num_experts_per_tok": 8,
        },
        **_qwen_tower(1152, 4304, 16, 2048, deepstack_visual_indexes=[0]),
    },
    "Qwen3.5-4B-tower": {
        "model_type": "qwen3_5",
        "text_config": _sizes(4, 2560, 9216, 16, 4),
        **_qwen_tower(1024, 4096, 16, 2560),
    },
    # To compare the others with.
    "Qwen3-8B": {"model_type": "qwen3", **_sizes(2, 4096, 12288, 32, 8)},
}


def _shrunk(config: Json) -> Json:
    """The same model with two heads and narrow layers, for a dry run."""
    if "text_config" in config:
        tower = config["vision_config"] | {"out_hidden_size": 256}
        return config | {"text_config": _shrunk(config["text_config"]), "vision_config": tower}
    narrow = _sizes(config["num_hidden_layers"], 256, 64, 2, 2) | {"moe_intermediate_size": 16}
    return config | narrow | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def write(folder: Path, name: str, tiny: bool) -> ModelSpec:
    """Writes the model, its prompts and `recipe.yaml`."""
    model = folder / "model"
    model.mkdir(parents=True, exist_ok=True)
    config = _SHARED | (_shrunk(MODELS[name]) if tiny else MODELS[name])
    sees = "vision_config" in config
    if sees:
        config["eos_token_id"] = END_ID
        config["text_config"] = config["text_config"] | _SHARED | {"eos_token_id": END_ID}
        write_processor(model, config)
    else:
        shutil.copy(tiny_model() / "tokenizer.model", model)  # it has a token for each digit
    (model / "config.json").write_text(json.dumps(config, indent=1))
    spec = read_spec(model, 1)
    file_names = family_named(spec.family).file_names
    shapes = tensor_shapes(spec)
    weights = {file_names(name)[0]: _draw(name, shape, spec) for name, shape in shapes.items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    _write_recipe(folder, tiny, sees)
    return spec


def _draw(name: str, shape: tuple[int, ...], spec: ModelSpec) -> torch.Tensor:
    """Each token's own embedding stays large in the stream, so that tokens go to all experts."""
    noise = torch.randn(shape)
    if name == EMBEDDING:
        return (noise / spec.embedding_scale).bfloat16()
    if len(shape) > 1:
        return (noise * _inputs(shape) ** -0.5).bfloat16()
    if name.endswith("A_log"):  # some heads remember for long, and some forget at once
        return 2 * noise - 2
    is_centered = spec.zero_centered_norms and "linear_attn" not in name
    mean = 1 if "norm" in name and not is_centered else 0
    return (mean + 0.1 * noise).bfloat16()


def _inputs(shape: tuple[int, ...]) -> int:
    """Of a matrix, a stack of them, or a convolution over patches."""
    return shape[-1] if len(shape) <= 3 else math.prod(shape[1:])


def _write_recipe(folder: Path, tiny: bool, sees: bool) -> None:
    prompt_tokens = 8 if tiny else PROMPT_TOKENS
    digits = np.random.default_rng(0).integers(10, size=(PROMPTS, prompt_tokens))
    rows: list[Json] = [{"prompt": "".join(map(str, row)), "answer": ""} for row in digits]
    if sees:
        rows = [row | {"images": [picture(3, row["prompt"]).url]} for row in rows]
        prompt_tokens += IMAGE_TOKENS
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "reward.py").write_text("def score(response_ids): return sum(response_ids) % 99\n")
    recipe = {
        "model": {"path": str(folder / "model"), "dtype": "bfloat16", "train_tower": sees},
        "data": {"train": str(folder / "prompts.jsonl"), "max_prompt_tokens": prompt_tokens + 8},
        "rollout": {
            "prompts_per_step": 2 if tiny else PROMPTS,
            "samples_per_prompt": 2 if tiny else SAMPLES_PER_PROMPT,
            "max_response_tokens": 16 if tiny else RESPONSE_TOKENS,
            "vllm": {"max_num_seqs": PROMPTS * SAMPLES_PER_PROMPT},  # fewer graphs to capture
        },
        "reward": {"function": f"{folder}/reward.py:score", "workers": 1},
        # Other runs share the GPU, so the plan and vLLM's sleep would misread its free memory.
        "memory": {
            "check": False,
            "engine_sleep": False,
            "tokens_per_microbatch": 16384,
            "recompute": "none",
            "offload": "none",
        },
        "run": {"steps": 2, "dir": str(folder / "run")},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
