"""A bf16 update on each back end against fp32 transformers."""

import importlib.util
import warnings
from collections import Counter

import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update, megarl_update, plain_update, stack

SAMPLES = make_samples([(5, [1, 170, 80]), (1, [30, 2]), (70, [33, 3, 90, 121])])
ALGORITHMS = {
    "qwen2": {"kl": {"coef": 0.3}},
    "qwen3": {"kl": {"coef": 0.3, "estimator": "exact"}},
    "llama": {"kl": {"coef": 0.3}, "entropy_coef": 0.05},
}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3"},
    "llama": {"attention_bias": True},
}


def waits_for_the_device(world, folder, backend):
    """Where an update of many packs waits more often than an update of one."""
    with stack(world, folder, "bfloat16", backend) as s:
        from megarl.training.actor import Actor

        actor, places = Actor(s.load(), Algorithm(), Optimizer()), []
        for budget in (10_000, 1, 10_000, 1):  # the first two warm up
            (update,) = s.pack(SAMPLES, budget=budget)
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                actor.compute_gradients(update)
                torch.cuda.set_sync_debug_mode("default")
            places.append(Counter((w.filename, w.lineno) for w in caught if "synchroniz" in str(w)))
        assert places[2], "reading the metrics waits once"
        return list(places[3] - places[2])


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_bf16_update(tmp_path, backend):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    cases = {}
    for name, fields in FAMILIES.items():
        folder = write_model(tmp_path / name, **WIDE, **fields)
        plain_model(folder).bfloat16().save_pretrained(folder := tmp_path / f"{name}-bf16")
        arguments = {
            "actor": folder,
            "older": folder,
            "samples": SAMPLES,
            "algorithm": ALGORITHMS[name],
        }
        options = {"dtype": "bfloat16", "backend": backend, "recompute": name == "llama"}
        cases[name] = megarl_update, arguments | options | {"budget": 300}
    cases["waits"] = waits_for_the_device, {"folder": folder, "backend": backend}
    results = on_ranks(1, cases, tmp_path)
    assert results.pop("waits") == [[]]
    for name, (ours,) in results.items():
        folder = cases[name][1]["actor"]
        assert ours[0]["actor/kl_loss"] == 0
        assert_same_update(ours, plain_update(folder, folder, SAMPLES, ALGORITHMS[name]), 0.06)
