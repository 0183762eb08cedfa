"""The portable engine, on whichever vLLM is installed."""

from importlib.util import find_spec

import pytest
import torch

from megarl.config.load import load_config
from megarl.models.spec import read_spec
from tests.gpu.test_routes import ENGINE, SLEEPING, TIGHT, write_wide
from tests.gpu.test_vllm import QWEN_1M
from tests.support.engines import check_engine, load
from tests.support.models import plain_model, write_model
from tests.support.processes import megarl, on_ranks, read_jsonl
from tests.support.routes import faults, route_figures


@pytest.fixture(autouse=True)
def _needs_vllm():
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")


def start(world, folder, settings):
    from megarl.engines.vllm_portable import PortableEngine

    spec = read_spec(folder, 256)
    return PortableEngine(load_config("tiny", ENGINE + settings), spec, world), spec


def contract(world, folders):
    # So small that prompts come in chunks, and requests wait and are pre-empted.
    settings = [*TIGHT, "memory.kv_cache_gib=0.0005", "memory.engine_sleep=true"]
    engine, _ = start(world, folders[0], settings)
    return check_engine(engine, world, folders, torch.bfloat16, 0.03)


def routes(world, folders):
    engine, spec = start(world, folders[0], SLEEPING)
    figures = route_figures(engine, world, spec, folders, torch.bfloat16)
    return faults(figures, agreement=0.6, gap=0.05)


def freed_and_claimed(world, folder):
    engine, _ = start(world, folder, SLEEPING)
    load(engine, plain_model(folder), world.device, torch.bfloat16)
    torch.cuda.empty_cache()
    before, _ = torch.cuda.mem_get_info()
    engine.sleep()
    return torch.cuda.mem_get_info()[0] - before, engine.unmapped()


def test_the_engine_contract(tmp_path):
    folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    assert on_ranks(1, {"vllm": (contract, {"folders": folders})}, tmp_path)["vllm"] == [True]


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_routes_are_the_ones_that_were_sampled_with(family, tmp_path):
    folders = [write_wide(tmp_path, family, seed) for seed in (0, 1)]
    assert on_ranks(1, {"vllm": (routes, {"folders": folders})}, tmp_path)["vllm"] == [[]]


def test_the_estimate_of_what_a_sleep_frees(tmp_path):
    case = freed_and_claimed, {"folder": write_model(tmp_path / "model", **QWEN_1M)}
    ((freed, claimed),) = on_ranks(1, {"vllm": case}, tmp_path)["vllm"]
    assert claimed == pytest.approx(freed, rel=0.05)


def test_a_run_with_partial_rollouts_has_a_small_gap_and_says_that_bursts_are_off(tmp_path):
    settings = ["rollout={engine: vllm_portable, max_staleness: 1}", "run.steps=4"]
    done = megarl("train", "tiny", *settings, f"run.dir={tmp_path}")
    assert "bursts are off" in done.stderr
    _validation, first, *_ = read_jsonl(tmp_path / "metrics.jsonl")
    assert first["training/rollout_logprob_gap"] < 0.03
