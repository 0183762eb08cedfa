"""Whole supervised runs of the tiny model, with a chat template of its own tokens."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from megarl.checkpoint.best import BestScore
from megarl.checkpoint.folder import choose
from megarl.cli import app
from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.locations import model_folder
from megarl.preparation import prepare
from tests.support.models import plain_model
from tests.support.processes import megarl, read_jsonl
from tests.support.sft_example import run_example

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
RECIPE = """
extends: tiny
model: {{path: {0}/model}}
data: {{train: [{0}/train.jsonl], val: [{0}/val.jsonl], template: auto}}
rollout: {{prompts_per_step: 5}}
algorithm: {{name: sft, entropy_coef: 0}}
reward: {{workers: 1}}
run: {{dir: {0}/run, steps: 6, eval_every: 3, save_every: 3, keep_samples: true}}
"""
LENGTH = "val-aux/parity/response_length/mean@1"  # only trained weights stop after one word
HELD_OUT = range(70, 77)  # more than a step takes


def parity(number):
    return "odd" if number % 2 else "even"


def turns(number):
    return [number, 3 * number][: 1 + number % 2]


def write_chats(path, numbers):
    with path.open("w") as file:
        for number in numbers:
            messages = []
            for asked in turns(number):
                messages.append({"role": "user", "content": str(asked)})
                messages.append({"role": "assistant", "content": parity(asked)})
            print(json.dumps({"messages": messages}), file=file)


def plain_loss(folder, numbers):
    """transformers' loss in float64, on tokens and labels that are put together by hand."""
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    model = plain_model(folder).double()
    total = 0.0
    count = 0
    for number in numbers:
        ids = []
        labels = []
        for asked in turns(number):
            question = [1, *pieces.encode(str(asked))]
            reply = [*pieces.encode(parity(asked)), 2]
            ids += question + reply
            labels += [-100] * len(question) + reply
        trained = 2 * len(turns(number))
        total += trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += trained
    return total / count


def column(run, tag):
    return [line[tag] for line in read_jsonl(run / "metrics.jsonl") if tag in line]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The inputs, and one run of them in `run`."""
    folder = tmp_path_factory.mktemp("sft")
    shutil.copytree(model_folder("builtin:tiny"), folder / "model")
    (folder / "model/tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    write_chats(folder / "train.jsonl", range(10, 22))
    write_chats(folder / "val.jsonl", HELD_OUT)
    (folder / "recipe.yaml").write_text(RECIPE.format(folder))
    done = megarl("train", folder / "recipe.yaml")
    (folder / "output").write_text(done.stdout + done.stderr)
    return folder


def test_the_held_out_loss_is_transformers_before_and_after(folder):
    losses = column(folder / "run", "val/loss")
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2
    megarl("export", folder / "run", folder / "exported")
    expected = [plain_loss(folder / name, HELD_OUT) for name in ("model", "exported")]
    assert [losses[0], losses[-1]] == pytest.approx(expected, abs=1e-4)

    output = (folder / "output").read_text()
    assert f"held-out loss {losses[-1]:.4f}" in output
    assert "engine\n" not in output
    assert "reward" not in output
    assert not column(folder / "run", "critic/score/mean")


def test_the_best_checkpoint_has_the_lowest_loss_unless_a_reward_decides(folder):
    best, _ = choose(folder / "run", best=True)
    assert best.score == pytest.approx(-min(column(folder / "run", "val/loss")[1:]))
    both = {"val/loss": 2.0, "val-core/a/acc/mean@1": 0.5}
    assert BestScore(None, print).score(1, both) == 0.5
    assert BestScore("val/loss", print).score(1, both) == -2


def test_a_resume_on_two_ranks_goes_on_alike_and_validates_by_reward(folder, tmp_path):
    settings = [f"run.resume={folder}/run/checkpoints/step_3", f"run.dir={tmp_path}"]
    settings += [f"data.val=[{folder}/val.jsonl, builtin:parity/val]", "memory.offload=all"]
    megarl("train", folder / "recipe.yaml", *settings, "run.eval_every=2", ranks=2)
    expected = column(folder / "run", "train/loss")[3:]
    assert column(tmp_path, "train/loss") == pytest.approx(expected, abs=1e-4)
    expected = column(folder / "run", "val/loss")[-1]
    assert column(tmp_path, "val/loss")[-1] == pytest.approx(expected, abs=1e-4)
    # The weights are synced for steps 4 and 6 alone.
    assert max(column(tmp_path, LENGTH)) <= 2
    assert len(column(tmp_path, "timing_s/sync_weights")) == 2


def test_a_replay_follows_the_kept_masks_in_a_pipeline(folder, tmp_path):
    kept = read_jsonl(folder / "run/samples/step_1.jsonl")
    assert [1, 1, 0, 0, 0, 1, 1] in [line.get("response_mask") for line in kept]
    settings = [f"rollout.replay={folder}/run", f"run.dir={tmp_path}", "parallel.pp=2"]
    megarl("train", folder / "recipe.yaml", *settings, ranks=2)
    for tag in ("train/loss", "val/loss"):
        assert column(tmp_path, tag) == pytest.approx(column(folder / "run", tag), abs=1e-4)


def test_a_later_run_names_the_directory_as_its_model(folder, tmp_path):
    settings = [f"model.path={folder}/run", f"run.dir={tmp_path}", "run.steps=1"]
    megarl("train", "tiny", *settings, "reward.workers=1")
    assert column(tmp_path, LENGTH)[0] <= 2
    assert load_config(str(tmp_path / "config.yaml"), []).model.path.endswith("checkpoints/step_6")
    with pytest.raises(InputError, match="is a checkpoint of run"):
        prepare(load_config("tiny", [settings[0], f"run.dir={folder}/run"]), 1)


def test_plan_report_and_verify(folder, tmp_path):
    def as_json(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    recipe = folder / "recipe.yaml"
    hardware = ["--gpus=2", "--gpu-memory=24"]
    plan = as_json("plan", recipe, f"model.path={folder}/run", "data.val=[]", *hardware)
    assert "It fits" in plan["verdict"]
    assert '"generate"' not in json.dumps(plan)
    assert '"generate"' in json.dumps(as_json("plan", recipe, *hardware))

    assert "No flag on the held-out loss" in megarl("report", folder / "run").stdout
    worse = shutil.copytree(folder / "run", tmp_path / "worse")
    lines = read_jsonl(worse / "metrics.jsonl")
    lines[-1]["val/loss"] = 9
    (worse / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "rising held-out loss" in json.dumps(as_json("report", worse))

    megarl("verify", recipe, "--layers=1")


@pytest.mark.parametrize(
    "setting",
    ["rollout.gpus=1", "rollout.max_staleness=1", "rollout.temperature=0.5", "algorithm.loss=gspo"],
)
def test_a_setting_that_cannot_go_with_it_is_refused(setting):
    with pytest.raises(InputError, match=f"algorithm.name=sft.*{setting.partition('=')[0]}="):
        load_config("tiny", ["algorithm.name=sft", setting])


def test_evaluation_needs_prompts_to_score(folder):
    with pytest.raises(InputError, match="prompts with answers"):
        prepare(load_config(str(folder / "recipe.yaml"), []), 1, train=False)


def test_the_example_runs_on_the_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sft, grpo = run_example(["model.path=builtin:tiny"], ["run.steps=1", "reward.workers=1"])
    assert sft[-1]["val/loss"] < sft[0]["val/loss"]
    assert len(grpo) == 1
    assert Path("runs/grpo/checkpoints/step_1").is_dir()
