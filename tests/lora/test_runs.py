"""Whole runs with adapters: their exports, checkpoints and resumes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import megarl as api
from megarl.checkpoint.folder import verify
from megarl.checkpoint.identity import differences, experiment
from megarl.checkpoint.tensors import Reader
from megarl.cluster.ray_connect import QUIET, quiet_home
from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.locations import model_folder
from megarl.models.peft_folder import CONFIG, WEIGHTS
from megarl.preparation import prepare
from tests.support.lora import ALL_LINEAR, peft_model, write_adapters
from tests.support.models import make_samples, plain_model, plain_scores
from tests.support.processes import megarl, read_jsonl
from tests.support.training import nudged
from tools.check_resume import outcome

SMALL = ["rollout={prompts_per_step: 4, samples_per_prompt: 8}", "reward.workers=1"]


def train(run, *settings, **options):
    return megarl("train", "tiny", f"run.dir={run}", *SMALL, *settings, **options)


def copy_of(name, folder):
    return shutil.copytree(model_folder(name), folder)


def largest_gap(model, lines):
    """Of a model's log-probs from those of kept samples."""
    (blank,) = make_samples([(1, [1])])
    gaps = []
    for line in lines[:6]:
        ids = {name: np.array(line[name]) for name in ("prompt_ids", "response_ids")}
        logprobs, _ = plain_scores(model, replace(blank, **ids), temperature=1.0)
        gaps.append((logprobs - torch.tensor(line["logprobs"])).abs().max().item())
    return max(gaps)


def test_both_exports_are_the_policy_that_sampled(tmp_path):
    base = copy_of("builtin:tiny", tmp_path / "base")
    start = write_adapters(base, tmp_path / "start", alpha_pattern={"o_proj": 2})
    run = tmp_path / "run"
    train(
        run,
        f"model={{path: {base}, lora: {{path: {start}}}}}",
        "algorithm.kl.coef=0.1",
        "memory={engine_sleep: true, offload: all}",  # a sleeping engine must get the base again
        "run={steps: 2, save_every: 1, keep_checkpoints: 2, keep_samples: true}",
        "data.val=[]",
    )
    first, second = read_jsonl(run / "metrics.jsonl")[-2:]
    assert first["actor/kl_loss"] < 1e-9 < second["actor/kl_loss"]  # to where the run began
    assert second["training/rollout_logprob_gap"] < 1e-5
    assert largest_gap(peft_model(base, start), read_jsonl(run / "samples/step_1.jsonl")) < 1e-4

    checkpoint = run / "checkpoints/step_1"
    (actor,) = Reader(checkpoint).roles.values()
    assert all(".lora_" in tensor for tensor in actor.shapes)
    lines = read_jsonl(run / "samples/step_2.jsonl")
    adapters = api.export(checkpoint, tmp_path / "adapters", adapter=True)
    merged = api.export(checkpoint, tmp_path / "merged")
    assert largest_gap(peft_model(base, adapters), lines) < 1e-4
    assert largest_gap(plain_model(merged), lines) < 1e-4
    assert largest_gap(peft_model(base, start), lines) > 1e-3

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"can't be read.*--base"):
        api.export(checkpoint, tmp_path / "again")
    again = api.export(checkpoint, tmp_path / "again", base=moved)
    assert all(x.read_bytes() == (again / x.name).read_bytes() for x in merged.iterdir())
    renamed = api.export(checkpoint, tmp_path / "renamed", adapter=True, base=moved)
    assert json.loads((renamed / CONFIG).read_text())["base_model_name_or_path"] == str(moved)

    def warnings_of_a_resume(adapters):
        settings = [f"model={{path: {moved}, lora: {{path: {adapters}}}}}"]
        job = prepare(load_config(str(run / "config.yaml"), settings), 1)
        changes = differences(job, experiment(job), verify(checkpoint))
        return [change for change in changes if "lora" in change]

    assert not warnings_of_a_resume(start.rename(tmp_path / "moved-start"))
    assert "other adapters" in warnings_of_a_resume(adapters)[0]

    nudged(moved, moved)
    with pytest.raises(InputError, match="not the model that they were trained on"):
        api.export(checkpoint, tmp_path / "wrong", base=moved)


@pytest.mark.slow
def test_a_resume_with_an_adapted_critic_and_a_new_reference(tmp_path):
    base = copy_of("builtin:tiny", tmp_path / "base")
    settings = [
        f"model={{path: {base}, dtype: bfloat16, lora: {{rank: 4, targets: [q_proj, up_proj]}}}}",
        "algorithm={name: ppo, kl: {coef: 0.1}}",
        "critic.lora.rank=2",
        "rollout.max_response_tokens=[{tokens: 4}, {tokens: 4, from_step: 2, "
        "reset_reference: true}]",
        "run={steps: 3, save_every: 1, keep_checkpoints: 3}",
        "data.val=[]",
    ]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(whole, *settings)
    steps = read_jsonl(whole / "metrics.jsonl")[-3:]
    assert [step["actor/kl_loss"] > 0 for step in steps] == [False, False, True]
    roles = Reader(whole / "checkpoints/step_2").roles
    assert roles.keys() == {"actor", "critic", "reference"}
    others = {name for role in roles.values() for name in role.shapes if ".lora_" not in name}
    assert others == {"score.weight", "score.bias"}

    shutil.copytree(whole, resumed)
    shutil.rmtree(resumed / "checkpoints/step_3")
    done = train(resumed, *settings, "model.lora.alpha=8", status=2)
    assert "adapters differ" in done.stderr
    train(resumed, *settings, "memory.offload=[actor,reference,critic,gradients]")
    assert outcome(resumed) == outcome(whole)
    on_top = prepare(load_config("tiny", [f"model.path={whole}", "model.lora.rank=2"]), 1)
    assert any("its run may delete it" in note for note in on_top.notes)


@pytest.mark.slow
def test_a_split_run_sends_only_the_adapters(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for name, value in (QUIET | quiet_home(tmp_path)).items():
        monkeypatch.setenv(name, value)
    base = model_folder("builtin:tiny-moe")
    start = write_adapters(base, tmp_path / "start", **ALL_LINEAR)
    model = f"model={{path: {base}, lora: {{path: {start}}}}}"
    settings = ["rollout.gpus=1", "run.steps=2", "data.val=[]", "algorithm.freeze_router=true"]
    done = train(tmp_path / "run", model, *settings)
    assert "differs from the trainer's" not in done.stderr
    adapter_bytes = sum(tensor.nbytes for tensor in load_file(start / WEIGHTS).values())
    for step in read_jsonl(tmp_path / "run/metrics.jsonl")[-2:]:
        assert step["training/rollout_logprob_gap"] < 1e-5
        assert step["perf/sync_bytes"] == adapter_bytes

    trained = load_file(api.export(tmp_path / "run", tmp_path / "out", adapter=True) / WEIGHTS)
    for name, tensor in load_file(start / WEIGHTS).items():
        assert tensor.equal(trained[name]) == (".mlp.gate." in name), name


@pytest.mark.slow
def test_verify_passes():
    settings = ["model.lora.rank=4", "parallel={tp: 2, ep: 2}", "rollout.max_response_tokens=16"]
    settings.append("model.path=builtin:tiny-moe")
    report = json.loads(megarl("verify", "tiny", "--json", *settings, ranks=2).stdout)
    (gradients,) = [check for check in report["checks"] if check["name"] == "each gradient"]
    assert ".lora_" in gradients["tensor"]
    assert report["ok"]
