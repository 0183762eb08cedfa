"""FP8 in vLLM and in Transformer Engine."""

from dataclasses import replace

import pytest
import torch

from megarl.config.load import load_config
from megarl.models.backend import choose_backend
from megarl.models.spec import read_spec
from megarl.rollout.start import start_engine
from tests.gpu.test_routes import (
    ENGINE,
    ROOMY,
    SLEEPING,
    TWO_RANKS,
    on_one_gpu,
    side_by_side,
    write_wide,
)
from tests.gpu.test_vllm import QWEN_1M
from tests.support.engines import PLAIN, draws, file_tensors, gap, generate, load, tokens
from tests.support.fp8 import round_model
from tests.support.models import plain_model, write_model
from tests.support.processes import megarl, on_ranks, read_jsonl

GAP = "training/rollout_logprob_gap"


@pytest.fixture(autouse=True)
def _needs_fp8(_needs_a_gpu):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")


def across_sleeps(world, folders, name):
    config = load_config("tiny", [*ENGINE, *SLEEPING, f"rollout={{fp8: true, engine: {name}}}"])
    backend = choose_backend(config.model, world.device)
    engine = start_engine(config, read_spec(folders[0], 256), backend, world)
    first, second = (plain_model(folder).bfloat16().float() for folder in folders)

    def sample(model, **changes):
        load(engine, model, world.device, torch.bfloat16)
        return generate(engine, world, draws(20), 1, replace(PLAIN, **changes))

    greedy = sample(first, temperature=0.0)
    addresses = [parameter.data_ptr() for parameter in engine._model.parameters()]
    for tensor_name, tensor in file_tensors(first, world.device, torch.bfloat16).items():
        assert engine.holds(tensor_name, tensor), tensor_name
        assert not engine.holds(tensor_name, 2 * tensor + 1), tensor_name

    # Only a cache in FP8 reads this scale.
    kv_scale = next(b for n, b in engine._model.named_buffers() if n.endswith("_k_scale"))
    kv_scale.fill_(0.02)
    engine.sleep()
    again = sample(first, temperature=0.0)
    assert kv_scale.item() == pytest.approx(0.02)
    assert tokens(again) == tokens(greedy)
    assert again[0].logprobs == pytest.approx(greedy[0].logprobs, abs=0.02)

    samples = sample(second)  # through the same CUDA graphs
    assert addresses == [parameter.data_ptr() for parameter in engine._model.parameters()]
    return gap(round_model(second), samples), gap(first, samples)


@pytest.mark.parametrize("engine", ["vllm", "vllm_portable"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_weights_and_scales_come_back_in_place(engine, family, tmp_path):
    pytest.importorskip("vllm")
    if family == "qwen2":
        folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    else:
        folders = [write_wide(tmp_path, family, seed) for seed in (0, 1)]
    case = across_sleeps, {"folders": folders, "name": engine}
    ((own, other),) = on_ranks(1, {"vllm": case}, tmp_path)["vllm"]
    assert own < other / 3


def test_verify_holds_across_two_ranks(tmp_path):
    pytest.importorskip("vllm")
    verify = [*on_one_gpu(2), "-m", "megarl", "verify", "tiny", "rollout.fp8=true"]
    verify += [*ROOMY, *TWO_RANKS]
    experts = f"model.path={write_wide(tmp_path, 'qwen2_moe')}"
    calls = {
        "dense": verify,
        "sliced experts": [*verify, experts],
        "whole experts": [*verify, experts, "rollout.expert_parallel=true"],
    }
    assert side_by_side(calls)[1] == []


def test_rollouts_with_adapters_on_real_weights_raise_no_alarm(smollm2, tmp_path):
    pytest.importorskip("vllm")
    settings = [f"model.path={smollm2}", "rollout.fp8=true", "model.lora.rank=8", "data.val=[]"]
    settings += ["memory.engine_sleep=true", "run.steps=3", f"run.dir={tmp_path}"]
    done = megarl("train", "quickstart", *settings)
    assert "log-prob gap between" not in done.stderr
    assert all(0.02 < step[GAP] < 0.3 for step in read_jsonl(tmp_path / "metrics.jsonl"))


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("model", ["builtin:tiny", "builtin:tiny-moe"])
def test_an_update_in_fp8_is_near_that_of_transformers(model, recompute):
    pytest.importorskip("transformer_engine")
    settings = [f"model.path={model}", f"memory.recompute={recompute}", "rollout.engine=embedded"]
    assert "te in FP8" in megarl("verify", "tiny", "model.fp8=true", *settings).stdout


def test_a_run_trained_in_fp8_goes_on_without_it(tmp_path):
    pytest.importorskip("transformer_engine")
    run = ["train", "tiny", "rollout.engine=embedded", "data.val=[]", f"run.dir={tmp_path}"]
    megarl(*run, "model.fp8=true", "run.steps=2", "run.save_every=2")
    done = megarl(*run, "model.backend=torch", "run.steps=4")
    assert "model.fp8 was true and is false" in done.stderr
    gaps = [step[GAP] for step in read_jsonl(tmp_path / "metrics.jsonl")]
    assert min(gaps[:2]) > max(gaps[2:]), "the first two steps were not in FP8"
