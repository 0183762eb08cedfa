"""A bf16 update on each back end against fp32 transformers."""

import importlib.util
import warnings
from collections import Counter

import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from tests.support import steps
from tests.support.memory import assert_same_steps, gradients_under, offloaded_steps
from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update, megarl_update, nudged, plain_update, stack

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
        recompute = {"llama": "full", "qwen3": "selective"}.get(name, "none")
        options = {"dtype": "bfloat16", "backend": backend, "recompute": recompute}
        cases[name] = megarl_update, arguments | options | {"budget": 300}
    cases["waits"] = waits_for_the_device, {"folder": folder, "backend": backend}
    results = on_ranks(1, cases, tmp_path)
    assert results.pop("waits") == [[]]
    for name, (ours,) in results.items():
        folder = cases[name][1]["actor"]
        assert ours[0]["actor/kl_loss"] == 0
        assert_same_update(ours, plain_update(folder, folder, SAMPLES, ALGORITHMS[name]), 0.06)


def hold_to_two_thirds(_):
    """Of what the update that has just run took beyond its weights."""
    torch.cuda.empty_cache()
    spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    limit = torch.cuda.memory_reserved() + spare * 2 / 3
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_offload_and_a_real_lack_of_memory(tmp_path, backend):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    shared = {
        "folder": write_model(tmp_path / "model", **WIDE),
        "dtype": "bfloat16",
        "backend": backend,
    }
    many = make_samples([(30, [200] * 4)] * 80)
    cases = {
        "offload": (offloaded_steps, shared | {"samples": SAMPLES}),
        "recovery": (gradients_under, shared | {"samples": many, "squeeze": hold_to_two_thirds}),
    }
    results = on_ranks(1, cases, tmp_path)
    assert_same_steps(results["offload"][0], 0.03)
    plain, squeezed, retries, _ = results["recovery"][0]
    assert retries
    assert_same_update(squeezed, plain, 0.02)


def test_whole_steps_of_actor_and_critic_in_float32(tmp_path):
    actor = write_model(tmp_path / "actor", model_type="qwen2", tie_word_embeddings=True)
    older = nudged(actor, tmp_path / "older", 0.05)
    samples = make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9, 21]), (7, [6])])
    shared = {"actor": actor, "older": older, "samples": steps.with_engine_logprobs(samples, older)}
    shared["head"] = steps.write_value_head(tmp_path / "head.safetensors", 48)
    cases = {
        n: (steps.megarl_step, shared | {"algorithm": getattr(steps, n)}) for n in ("PPO", "GSPO")
    }
    for name, (ours,) in on_ranks(1, cases, tmp_path).items():
        for found, expected in zip(ours, steps.plain_step(**cases[name][1]), strict=True):
            assert_same_update(found, expected, 1e-3)
