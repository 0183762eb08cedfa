"""Experts in vLLM: its routes, the weight sync over NCCL, and `megarl verify`.

The runs of each test go side by side, since they mostly wait for compilers. Use `pytest -s`.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megarl.builtin.tiny_model import tiny_model
from megarl.cluster.ray_connect import QUIET
from tests.gpu.routes_in_vllm import MARK
from tests.support.families import write_family
from tests.support.processes import ROOT, environment, read_jsonl
from tests.support.routes import faults

WIDE = {"hidden_size": 256, "head_dim": 64, "vocab_size": 2048, "max_position_embeddings": 1024}
WIDE |= {"intermediate_size": 128, "num_experts_per_tok": 4}
FIELDS = {
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 128},
    "qwen2_moe": {"num_experts": 16, "moe_intermediate_size": 128}
    | {"shared_expert_intermediate_size": 256},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 40},
    "olmoe": {"num_experts": 16},
    "granitemoe": {"num_local_experts": 32, "num_experts_per_tok": 8},
    "glm4_moe": {"n_routed_experts": 16, "moe_intermediate_size": 128},
}
ENGINE = ["model.dtype=bfloat16", "rollout.max_response_tokens=240", "rollout.vllm.max_num_seqs=12"]
ROOMY = ["memory.kv_cache_gib=0.1", "memory.engine_sleep=false"]
# A sleep checks that the free memory grew, so it must free more than the other runs take meanwhile.
SLEEPING = ["memory.kv_cache_gib=3", "memory.engine_sleep=true"]
# 32 blocks. Prompts come in chunks, requests are pre-empted, and freed blocks are reused.
TIGHT = ["memory.kv_cache_gib=0.0015", "memory.engine_sleep=false"]
TIGHT += ["rollout.vllm.max_num_batched_tokens=64"]
CACHES = {"qwen3_moe": SLEEPING, "granitemoe": TIGHT}
TWO_RANKS = ["rollout.tp=2", "rollout.vllm={enforce_eager: true, disable_custom_all_reduce: true}"]


@pytest.fixture(autouse=True)
def _needs_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM")
    tiny_model()  # written once, before the runs share it


def write_wide(root, family, seed=0):
    folder = write_family(root / f"{family}-{seed}", family, seed, **WIDE | FIELDS[family])
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    return folder


def side_by_side(calls, **variables):
    """Runs commands at once, each to its end. Returns them, and the output of those that failed."""

    def run(call):
        command = ["timeout", "400", *map(str, call)]
        env = environment(OMP_NUM_THREADS="2", **variables)
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)

    with ThreadPoolExecutor(len(calls)) as pool:
        runs = dict(zip(calls, pool.map(run, calls.values()), strict=True))
    failures = [
        f"{name} ended with {done.returncode}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        for name, done in runs.items()
        if done.returncode
    ]
    return runs, failures


def on_one_gpu(ranks):
    return ["bash", ROOT / "tools/ranks_on_one_gpu.sh", ranks]


def test_routes_are_the_ones_that_were_sampled_with(tmp_path):
    calls = {}
    for family in FIELDS:
        folders = [write_wide(tmp_path, family, seed) for seed in (0, 1)]
        settings = ENGINE + CACHES.get(family, ROOMY)
        calls[family] = [sys.executable, "-m", "tests.gpu.routes_in_vllm", *folders, *settings]
    runs, problems = side_by_side(calls)
    for family, done in runs.items():
        if MARK not in done.stdout:
            continue
        figures, counts = json.loads(done.stdout.split(MARK)[1].splitlines()[0])
        print(family, counts)
        for case in ("one request", "two groups"):
            print(f"  {case}: {figures[case]}")
        # Another token's routes would agree for a tenth at most.
        problems += [f"{family}, {fault}" for fault in faults(figures, agreement=0.6, gap=0.05)]
        gaps = figures["two groups"]
        if family == "qwen3_moe" and gaps["replayed gap"] > gaps["free gap"] / 2:
            problems.append(f"{family}: replay doesn't halve the gap")
        expected = ["graph replays"]
        expected += ["cache hits"] if family != "mixtral" else []  # all its layers slide
        expected += ["pre-emptions"] if CACHES.get(family) is TIGHT else []
        problems += [f"{family} had no {event}" for event in expected if not counts.get(event)]
        if counts["tokens a burst"] == 1:
            problems.append(f"{family} had no bursts")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_verify_with_vllm_on_two_ranks(backend, tmp_path):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    verify = [*on_one_gpu(4), "-m", "megarl", "verify", "tiny", f"model.backend={backend}"]
    verify += [*TWO_RANKS, *ROOMY, "memory.offload=none", "rollout.max_response_tokens=24"]
    layouts = {
        "EP2 x TP2": ["qwen3_moe", "parallel.ep=2", "parallel.tp=2"],
        "EP4": ["qwen2_moe", "parallel.ep=4", "rollout.expert_parallel=true"],
    }
    calls = {
        name: [*verify, f"model.path={write_wide(tmp_path, family)}", *settings]
        for name, (family, *settings) in layouts.items()
    }
    runs, problems = side_by_side(calls)
    print(*(done.stdout for done in runs.values()), sep="\n")
    assert not problems, "\n".join(problems)


def test_a_split_run_gets_its_experts_and_sends_its_routes(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    train = [*on_one_gpu(2), "-m", "megarl", "train", "tiny", f"run.dir={tmp_path / 'run'}"]
    train += [f"model.path={write_wide(tmp_path, 'qwen3_moe')}", "parallel.ep=2", "rollout.gpus=2"]
    train += [*TWO_RANKS, "memory={offload: none, kv_cache_gib: 0.1, bucket_mib: 1}", "data.val=[]"]
    train += ["run={steps: 3, keep_samples: true, save_every: 0}", "algorithm.entropy_coef=0.01"]
    train += ["model.backend=torch"]
    _, problems = side_by_side({"split": train}, MEGARL_SHARE_GPU="1", **QUIET)
    assert not problems, problems[0]
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    gaps = [step["training/rollout_logprob_gap"] for step in steps]
    print("log-prob gaps:", gaps)
    assert max(gaps) < 0.03
    assert steps[-1]["rollout/replica_restarts"] == 0
    assert (tmp_path / "run/samples/step_3.routes.safetensors").exists()
