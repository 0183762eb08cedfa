"""Real NCCL ranks, sharing the first GPU."""

import importlib.util
import json
import subprocess

import pytest

from tests.gpu.qkv_at_tp4 import number_the_heads
from tests.support.models import plain_model, write_model
from tests.support.processes import ROOT, environment, read_jsonl

SHARED = ["memory.offload=none", "memory.kv_cache_gib=0.1", "rollout.tp=2"]
SHARED += ["rollout.vllm={enforce_eager: true, disable_custom_all_reduce: true}"]
LAYOUTS = {
    "TP2xPP2": ["parallel.tp=2", "parallel.pp=2"],
    "TP2xCP2": ["parallel.tp=2", "parallel.cp=2"],
}


def four_ranks(module, *arguments):
    call = ["bash", ROOT / "tools/ranks_on_one_gpu.sh", "4", "-m", module, *arguments]
    done = subprocess.run(call, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("backend", ["torch", "te"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_verify(layout, backend):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    report = json.loads(
        four_ranks(
            "megarl",
            "verify",
            "tiny",
            "--json",
            *SHARED,
            f"model.backend={backend}",
            *LAYOUTS[layout],
        )
    )
    print(report)
    assert report["ok"]
    assert f"bfloat16, back end {backend}" in report["setup"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training(layout, tmp_path):
    settings = ["run.steps=4", "algorithm.kl.coef=0.01", "memory.engine_sleep=true", "data.val=[]"]
    settings += ["algorithm.name=ppo", "algorithm.kl.estimator=exact", "memory.offload=all"]
    four_ranks(
        "megarl", "train", "tiny", *SHARED, f"run.dir={tmp_path}", *settings, *LAYOUTS[layout]
    )
    steps = read_jsonl(tmp_path / "metrics.jsonl")
    assert [m["training/rollout_logprob_gap"] < 0.03 for m in steps] == [True] * 4
    assert steps[0]["actor/kl_loss"] == pytest.approx(0, abs=1e-6)
    assert steps[-1]["actor/kl_loss"] > 1e-3
    assert steps[-1]["critic/values/max"] > 0


def test_kv_heads_are_copied_where_the_engine_has_more_ranks(tmp_path):
    model = plain_model(write_model(tmp_path / "random", head_dim=32))
    number_the_heads(model)
    model.save_pretrained(tmp_path)
    assert four_ranks("tests.gpu.qkv_at_tp4", tmp_path, *SHARED).count("holds its heads") == 4
