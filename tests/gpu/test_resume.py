"""Checkpoints of a run through vLLM."""

import importlib.util
import signal

import pytest
import torch

from tests.support import faults
from tests.support.checkpoints import assert_equal, save, training
from tests.support.models import write_model
from tests.support.processes import megarl, on_ranks, python, read_jsonl

SETTINGS = [
    "run={steps: 8, save_every: 2, eval_every: 3}",
    "algorithm={name: ppo, kl: {coef: 0.01}}",
    "memory={engine_sleep: true, kv_cache_gib: 0.1}",
    "rollout.vllm.enforce_eager=true",
]
PLAIN_VLLM = """import sys, vllm
llm = vllm.LLM(sys.argv[1], enforce_eager=True, kv_cache_memory_bytes=2**26, max_model_len=32,
               gpu_memory_utilization=0.01)
asked = vllm.SamplingParams(max_tokens=1, temperature=0, logprobs=0)
(answer,) = llm.generate({"prompt_token_ids": [3, 4, 5]}, asked)[0].outputs
print(answer.token_ids[0], answer.cumulative_logprob)"""


def restores(world, folder, root, backend, saving, loading):
    """The weights that were saved and loaded, and those of both after one more step."""
    axes = {"dtype": "bfloat16", "backend": backend}
    with training(world, folder, saving, **axes) as t:
        t.step(), t.step()
        assert not save(t.saver(root), 2, t.models).error
        saved, _, unbroken = t.weights(), t.step(), t.weights()
    with training(world, folder, loading, **axes) as t:
        t.resume(root)
        return saved, t.weights(), unbroken, (t.step(), t.weights())[1]


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_each_kind_of_adam_goes_on_from_the_others_state(backend, tmp_path):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    shared = {"folder": write_model(tmp_path / "model", hidden_size=256, head_dim=64)}
    kinds = [{"offload": "none"}, {"offload": "all", "optimizer_step": "gpu"}]
    cases = {
        (a, b): (
            restores,
            shared
            | {
                "root": tmp_path / f"{a}{b}",
                "backend": backend,
                "saving": kinds[a],
                "loading": kinds[b],
            },
        )
        for a, b in ((0, 0), (0, 1), (1, 0))
    }
    for ((saved, loaded, unbroken, resumed),) in on_ranks(1, cases, tmp_path).values():
        assert_equal(loaded, saved)
        # Attention's backward is not deterministic. Lost moments or counts would give 30% or more.
        moved, error = (
            sum((x[k].float() - unbroken[k].float()).square().sum() for k in saved).sqrt()
            for x in (saved, resumed)
        )
        print(error / moved)
        assert error < 0.05 * moved


def test_a_stopped_run_goes_on_with_the_same_memory_and_exports(tmp_path):
    pytest.importorskip("vllm")
    train = ["train", "tiny", f"run.dir={tmp_path}", *SETTINGS, "memory.offload=[actor,critic]"]
    stop = faults.at("step 6 testing", faults.send_and_hang, signal.SIGTERM)
    megarl(*train, before=stop, status=128 + signal.SIGTERM)
    assert "resuming after step 6" in megarl(*train).stdout
    lines = read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(9))
    assert all(line["training/rollout_logprob_gap"] < 0.03 for line in lines[1:])
    assert lines[7]["actor/kl_loss"] > lines[2]["actor/kl_loss"] > 0  # the same reference
    # No save, validation or resume leaves anything behind for the engine to wake into.
    held = [s["memory/reshard_gib"] - s["memory/overhead_gib"] for s in lines[2:6] + lines[7:]]
    print(held)
    assert max(held) - min(held) < 0.005

    from transformers import AutoModelForCausalLM

    megarl("export", tmp_path, tmp_path / "model")
    done = python("-c", PLAIN_VLLM, tmp_path / "model")
    assert done.returncode == 0, done.stderr
    token, logprob = done.stdout.split()[-2:]
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(torch.tensor([[3, 4, 5]]))[0]
    expected = logits[0, -1].float().log_softmax(-1)[int(token)].item()
    assert float(logprob) == pytest.approx(expected, abs=0.05)
