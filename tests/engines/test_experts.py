"""The embedded engine with experts: its routes, and its checks on a sync."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.builtin.tiny_model import tiny_model
from megarl.data.sample import ROUTES
from megarl.engines.embedded import EmbeddedEngine
from megarl.errors import InputError, RunError
from megarl.models.spec import read_spec
from megarl.reshard.expert_weights import ExpertShard
from megarl.rollout import runner
from tests.support.engines import PLAIN, draws, expert_update, load, rest_of, started
from tests.support.families import MIXTURES, write_family
from tests.support.models import plain_model
from tests.support.processes import megarl, read_jsonl
from tests.support.routes import faults, rerun, route_figures, same_experts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_family(tmp_path_factory.mktemp("model"), "qwen3_moe", seed) for seed in (0, 1)]


def start(world, folder, shard=None):
    return EmbeddedEngine(read_spec(folder, 1), torch.float32, world.device, shard)


@pytest.mark.parametrize("family", MIXTURES)
def test_routes_and_logprobs_are_those_of_transformers(family, world, tmp_path):
    folder = write_family(tmp_path, family)
    engine = start(world, folder)
    model = plain_model(folder)
    load(engine, model, world.device, torch.float32)
    for sample in rest_of(started(engine, draws(9, 1), 2, replace(PLAIN, max_tokens=6))):
        logprobs, routes = rerun(model, sample, replay=False)
        assert sample.inputs[ROUTES].dtype == np.uint8
        assert same_experts(sample.inputs[ROUTES], routes).all()
        np.testing.assert_allclose(sample.logprobs, logprobs, atol=1e-4)


def test_evaluation_loads_experts_from_files_as_a_run_syncs_them(world, tmp_path):
    folder = write_family(tmp_path / "model", "glm4_moe", vocab_size=15)
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    settings = [f"model.path={folder}", "model.dtype=bfloat16", "eval.keep_samples=true"]
    settings += ["rollout.tp=2", "rollout.expert_parallel=true"]
    megarl("train", "tiny", *settings, f"run.dir={tmp_path / 'run'}", "run.steps=1", ranks=2)
    megarl("eval", "tiny", *settings, "--samples", tmp_path / "eval.jsonl", ranks=2)
    synced = read_jsonl(tmp_path / "run/validation/step_0.jsonl")
    loaded = read_jsonl(tmp_path / "eval.jsonl")
    assert [line["logprobs"] for line in loaded] == [line["logprobs"] for line in synced]


def test_routes_hold_across_sleeps_and_pauses(world, folders):
    spec = read_spec(folders[0], 1)
    figures = route_figures(start(world, folders[0]), world, spec, folders, torch.float32, 70)
    assert not faults(figures, agreement=1, gap=1e-5)


def test_a_resumed_response_keeps_its_early_routes(world, folders, monkeypatch):
    monkeypatch.setattr(runner, "TOKENS_PER_ROUND", 2)
    engine = start(world, folders[0])
    before, after = (plain_model(folder) for folder in folders)
    load(engine, before, world.device, torch.float32)
    running = started(engine, draws(3), 1, replace(PLAIN, max_tokens=4))
    assert not running.step()
    running.pause()
    load(engine, after, world.device, torch.float32)
    running.resume(1)
    (sample,) = rest_of(running)
    routes = sample.inputs[ROUTES]
    old, new = (rerun(model, sample, replay=False)[1] for model in (before, after))
    assert len(routes) == 6
    assert same_experts(routes, old).all(1).tolist() == [True] * 4 + [False] * 2
    assert same_experts(routes, new).all(1).tolist() == [False] * 4 + [True] * 2


def test_validation_keeps_no_routes(world, folders):
    engine = start(world, folders[0])
    load(engine, plain_model(folders[0]), world.device, torch.float32)
    prompts = [replace(draw, epoch=-1) for draw in draws(3)]
    (sample,) = rest_of(started(engine, prompts, 1, replace(PLAIN, max_tokens=2)))
    assert sample.inputs == {}


def drop_expert_7(part, tensor):
    if (part.layer, part.matrix) != (2, "up"):
        return part, tensor
    return part._replace(shard=part.shard._replace(experts=range(4, 7))), tensor[:3]


def swap_experts_5_and_6(part, tensor):
    return part, tensor[[0, 2, 1, 3]] if part.layer == 3 else tensor


def swap_gate_and_up(part, tensor):
    return part._replace(matrix={"gate": "up", "up": "gate", "down": "down"}[part.matrix]), tensor


def send_another_ranks(part, tensor):
    return part._replace(shard=part.shard._replace(experts=range(4))), tensor


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (drop_expert_7, r"left out weights of expert 7 in layer 2 \(up"),
        (swap_experts_5_and_6, "expert 5 in layer 3 is not the trainer's"),
        (swap_gate_and_up, r"expert 4 in layer 0 is not the trainer's \(gate"),
        (send_another_ranks, r"sent .*range\(0, 4\).* that holds .*range\(4, 8\)"),
    ],
)
def test_a_missed_or_misplaced_expert_is_caught(fault, message, world, folders):
    engine = start(world, folders[0], ExpertShard(range(4, 8), range(32)))
    model = plain_model(folders[0])
    load(engine, model, world.device, torch.float32)  # so a missed expert still has its values
    update = expert_update(engine, model, world.device, torch.float32)
    with pytest.raises(RunError, match=message):
        engine.load_weights([], update._replace(parts=(fault(*pair) for pair in update.parts)))
    with pytest.raises(RunError, match="left out weights of expert 4 in layer 0"):
        engine.load_weights([])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmoe", {"norm_topk_prob": True}),
        ("olmoe", {"rms_norm_eps": 1e-6}),
        ("qwen2_moe", {"qkv_bias": False}),
        ("granitemoe", {"attention_bias": True}),
        ("glm4_moe", {"tie_word_embeddings": True}),
    ],
)
def test_a_field_that_vllm_ignores_is_refused(family, changes, tmp_path):
    spec = read_spec(write_family(tmp_path, family, **changes), 1)
    with pytest.raises(InputError, match=f"vLLM ignores {next(iter(changes))}"):
        spec.vllm_config()
