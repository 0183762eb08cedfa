"""The builtin models: seeded, with a SentencePiece tokenizer, and written on first use.

`builtin:tiny` is a Llama. `builtin:tiny-moe` is a Qwen3 with eight experts in each layer.
"""

import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

from megarl.cache import cached_folder
from megarl.models.spec import read_spec
from megarl.models.table import EMBEDDING, HEAD, tensor_shapes

_VOCAB = 15  # three special tokens, ten digits, `even` and `odd`
_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that every GPU attention kernel takes
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTURE = _LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
CONFIGS = {"builtin:tiny": _LLAMA, "builtin:tiny-moe": _MIXTURE}


def tiny_model(name: str = "builtin:tiny") -> Path:
    """The folder of one of the models in CONFIGS."""
    write = partial(_write, CONFIGS[name])
    return cached_folder(name.removeprefix("builtin:"), Path(__file__).read_bytes(), write)


def _write(config: dict[str, Any], folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": _VOCAB}, indent=1))
    _write_tokenizer(folder)
    _write_weights(folder)


def _write_tokenizer(folder: Path) -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["0123456789"]),
        model_writer=model,
        model_type="char",
        vocab_size=_VOCAB,
        user_defined_symbols=["even", "odd"],
        add_dummy_prefix=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def _write_weights(folder: Path) -> None:
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in tensor_shapes(read_spec(folder, 1)).items():
        # Layers start small beside the embedding, so a token's identity reaches the head.
        std = {EMBEDDING: 1.0, HEAD: 0.1}.get(name, 0.03)
        values = np.ones(shape) if len(shape) == 1 else rng.normal(0, std, shape)
        weights[name] = values.astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
