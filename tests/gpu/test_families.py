"""Every family in bfloat16: on both back ends, and through vLLM with bursts."""

import importlib.util
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from megarl.builtin.tiny_model import tiny_model
from megarl.config.load import load_config
from megarl.models.families import family_named
from megarl.models.spec import read_spec
from tests.support.engines import check_engine
from tests.support.families import FAMILIES, gpu_sizes, slack, write_family
from tests.support.models import make_samples, plain_model, rounding_errors
from tests.support.processes import on_ranks, python, read_jsonl
from tests.support.training import (
    assert_same_update,
    largest_logprob_error,
    megarl_update,
    plain_update,
)

WINDOW = 40  # no multiple of a kernel's tile or of a cache block
WIDE = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 1024}
# Of the longest shared prompt, whole tiles of keys are outside every window of a response.
SAMPLES = make_samples([(5, [1, 170, 80]), (1, [30, 2]), (330, [33, 3, 90, 121])])
ALGORITHM = {"kl": {"coef": 0.3}, "entropy_coef": 0.05}
RUN = [
    "run.steps=2",
    "data.val=[]",
    "optimizer.lr=1e-4",
    "model.backend=torch",
    "rollout.engine=auto",
    "rollout.prompts_per_step=4",
    "rollout.max_response_tokens=300",
    "rollout.vllm.max_num_seqs=32",
    "memory.kv_cache_gib=0.1",
    "memory.engine_sleep=false",  # a sleep checks the free memory, which the other runs change
]


def write_wide(folder, name, seed=0, **changes):
    fields = WIDE | gpu_sizes(name) | changes
    if "sliding_window" in FAMILIES[name]:
        fields["sliding_window"] = WINDOW
    write_family(folder, name, seed, **fields)
    config = (folder / "config.json").read_text()
    # Rounded, so that the trainer and transformers have the same weights.
    rounded = folder.with_name(f"{folder.name}-bfloat16")
    plain_model(folder).bfloat16().save_pretrained(rounded)
    (rounded / "config.json").write_text(config)
    return rounded


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    root = tmp_path_factory.mktemp("models")
    # Among so many ids, a response seldom meets its end token.
    names = [name for name, fields in FAMILIES.items() if "text_config" not in fields]
    return {name: write_wide(root / name, name, vocab_size=2048) for name in names}


@pytest.mark.parametrize("backend", ["torch", "te"])
def test_logprobs_and_gradients(folders, backend, tmp_path):
    if backend == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    cases = {}
    for name, folder in folders.items():
        shared = {"samples": SAMPLES, "dtype": "bfloat16", "backend": backend}
        update = {"actor": folder, "older": folder, "algorithm": ALGORITHM, "budget": 700}
        cases[name, "logprobs"] = largest_logprob_error, shared | {"folder": folder}
        cases[name, "update"] = megarl_update, shared | update
    results = on_ranks(1, cases, tmp_path)
    errors = {name: results[name, "logprobs"][0] for name in folders}
    print("largest errors in a log-prob:", errors)
    for name, folder in folders.items():
        print("gradients of", name)
        assert errors[name] < 0.2 * slack(name)
        expected = plain_update(folder, folder, SAMPLES, ALGORITHM, torch.float64)
        assert_same_update(results[name, "update"][0], expected, 0.06 * slack(name))


def logprob_gap(folder):
    """The mean over a run of two steps."""
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    run = folder.with_name(f"{folder.name}-run")
    paths = [f"model.path={folder}", f"run.dir={run}"]
    done = python("-m", "megarl", "train", "tiny", *paths, *RUN, OMP_NUM_THREADS="2")
    assert done.returncode == 0, done.stdout + done.stderr
    output = done.stdout + done.stderr
    assert "can't run in bursts" not in output
    assert ("bursts are off" not in output) == family_named(read_spec(folder, 1).family).bursts
    steps = read_jsonl(run / "metrics.jsonl")
    assert [step["response_length/mean"] > 5 * WINDOW for step in steps] == [True, True]
    return sum(step["training/rollout_logprob_gap"] for step in steps) / len(steps)


def test_a_run_through_vllm_has_a_plain_models_gap(folders):
    pytest.importorskip("vllm")
    tiny_model()  # written once, before the runs share it
    with ThreadPoolExecutor(len(folders)) as pool:  # side by side: they mostly wait for compilers
        gaps = dict(zip(folders, pool.map(logprob_gap, folders.values()), strict=True))
    print("log-prob gaps:", gaps)
    samples = make_samples([(4, [300] * 4)])
    for name, gap in gaps.items():  # the engine rounds, and so does the trainer
        assert gap < 1.5 * rounding_errors(folders[name], samples, 1.0).mean(), name


def contract(world, folders):
    from megarl.engines.vllm_engine import VllmEngine

    settings = ["model.dtype=bfloat16", "memory.engine_sleep=true"]
    settings += ["rollout.max_response_tokens=240", "rollout.vllm.max_num_seqs=12"]
    # So small that prompts come in chunks, requests are pre-empted, and freed blocks are reused.
    settings += ["memory.kv_cache_gib=0.0005", "rollout.vllm.max_num_batched_tokens=64"]
    engine = VllmEngine(load_config("tiny", settings), read_spec(folders[0], 256), world)
    assert engine.tokens_per_step > 1
    assert len(engine._core.scheduler.kv_cache_config.kv_cache_groups) == 2
    return check_engine(engine, world, folders, torch.bfloat16, 0.03)


def test_the_engine_contract_with_two_block_tables(tmp_path):
    pytest.importorskip("vllm")
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    layers = {"num_hidden_layers": 2, "max_window_layers": 1}
    folders = [
        write_wide(tmp_path / str(seed), "qwen2-mixed", seed, **sizes, **layers) for seed in (0, 1)
    ]
    case = contract, {"folders": folders}
    assert on_ranks(1, {"vllm": case}, tmp_path)["vllm"] == [True]
