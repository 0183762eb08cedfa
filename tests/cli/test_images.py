"""Whole runs on images."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from megarl.checkpoint.export import export
from megarl.checkpoint.folder import verify
from megarl.data.tokenizer import Tokenizer
from tests.support.images import picture, write_seeing
from tests.support.models import plain_model
from tests.support.processes import megarl, read_jsonl

RECIPE = """
extends: tiny
model: {path: model}
data: {train: [rows.jsonl], val: [], max_prompt_tokens: 64}
rollout: {prompts_per_step: 3, samples_per_prompt: 2, max_response_tokens: 6}
reward: {function: own.py, workers: 1}
run: {dir: run, steps: 2, keep_samples: true}
"""
OWN = """
import PIL.Image

def compute_score(solution_str):
    return sum(map(ord, solution_str)) % 3

class Camera:
    def reset(self, row):
        self.shots = [PIL.Image.new("RGB", (16, 24), "red")]

    def step(self, text):
        return (self.shots.pop(), 0, False) if self.shots else ("", 0, True)
"""


def write_inputs(model_type):
    write_seeing(Path("model"), model_type)
    Path("recipe.yaml").write_text(RECIPE)
    Path("own.py").write_text(OWN)
    rows = [{"prompt": "Say"}]
    for number in range(2):
        Path(f"{number}.jpg").write_bytes(picture(32, 24, number, "JPEG"))
        rows.append({"prompt": "<image>Say", "images": [f"{number}.jpg"]})
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def changed_by_training(run):
    """The names of the tensors that differ in the export, as transformers loads it."""
    out = Path(f"{run}_export").absolute()
    export(verify(Path(run) / "checkpoints/step_2"), out)
    assert Tokenizer(out).fingerprint == Tokenizer(Path("model")).fingerprint
    names = {name for path in out.glob("*.safetensors") for name in load_file(path)}
    assert names <= load_file("model/model.safetensors").keys()
    before = dict(plain_model("model").named_parameters())
    after = dict(plain_model(out).named_parameters())
    assert all(after[name].allclose(before[name], atol=0.05) for name in before)
    return {name: not after[name].equal(before[name]) for name in before}


def gaps(run):
    return [step["training/rollout_logprob_gap"] for step in read_jsonl(f"{run}/metrics.jsonl")]


@pytest.mark.slow
def test_a_run_with_a_frozen_tower_is_replayed_exported_and_reported(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs("qwen2_5_vl")
    episodes = ["rollout.environment=own.py:Camera", "rollout.max_response_tokens=64"]
    megarl("train", "recipe.yaml", *episodes, "rollout.stop=[a, b, c, d, e, f, g, h, i, j, k, l]")
    assert max(gaps("run")) < 1e-4
    kept = read_jsonl("run/samples/step_1.jsonl")
    assert max(len(line.get("images", ())) for line in kept) == 2
    assert sum("url" in image for line in kept for image in line.get("images", ())) == 3
    for name, changed in changed_by_training("run").items():
        assert changed != name.startswith("model.visual."), name
    index = json.loads(Path("run/checkpoints/step_2/tensors.json").read_text())
    assert {key.split("/")[1] for key in index["boxes"] if ".visual." in key} == {"weight"}

    settings = ["rollout.replay=run", "run.dir=again", "rollout.max_response_tokens=64"]
    megarl("train", "recipe.yaml", *settings)
    assert max(gaps("again")) < 1e-4
    megarl("report", "run")
    assert '<img src="data:image/jpeg;base64,' in Path("run/report.html").read_text()
