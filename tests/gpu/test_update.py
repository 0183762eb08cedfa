"""A bf16 update on each back end against fp32 transformers."""

import importlib.util

import pytest

from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update, megarl_update, plain_update

SAMPLES = make_samples([(5, [1, 170, 80]), (1, [30, 2]), (70, [33, 3, 90, 121])])
ALGORITHM = {"entropy_coef": 0.05, "kl": {"coef": 0.3}}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3"},
    "llama": {"attention_bias": True},
}


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_bf16_update(tmp_path, backend):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    cases = {}
    for name, fields in FAMILIES.items():
        folder = write_model(tmp_path / name, **WIDE, **fields)
        plain_model(folder).bfloat16().save_pretrained(folder := tmp_path / f"{name}-bf16")
        arguments = {"actor": folder, "older": folder, "samples": SAMPLES, "algorithm": ALGORITHM}
        options = {"dtype": "bfloat16", "backend": backend, "recompute": name == "llama"}
        cases[name] = megarl_update, arguments | options | {"budget": 300}
    for name, (ours,) in on_ranks(1, cases, tmp_path).items():
        folder = cases[name][1]["actor"]
        assert ours[0]["actor/kl_loss"] == 0
        assert_same_update(ours, plain_update(folder, folder, SAMPLES, ALGORITHM), 0.06)
