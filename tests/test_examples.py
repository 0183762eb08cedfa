"""The files in examples/, run as they say. Those for SFT are in tests/cli/test_sft.py."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.classifiers import write_classifier
from tests.support.processes import ROOT, megarl, python, read_jsonl


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(
        shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    )


def command_in(file):
    return shlex.split(re.search(r"^(?:#   )?megarl (.*)", Path(file).read_text(), re.MULTILINE)[1])


def test_the_index_lists_every_folder():
    listed = re.findall(r"^\| \[(\w+)\]", (ROOT / "examples/README.md").read_text(), re.MULTILINE)
    assert set(listed) == {path.parent.name for path in ROOT.glob("examples/*/*.*")}


def test_reward(enter):
    enter("reward")
    done = megarl(*command_in("reward.py"))
    assert [json.loads(line)["score"] for line in done.stdout.splitlines()] == [1, 0.5, 0]


def test_callbacks(enter):
    enter("callbacks")
    megarl(*command_in("callbacks.py"), "run={dir: run, eval_every: 1}", "optimizer.lr=1e-12")
    assert [line["step"] for line in read_jsonl("run/worst.jsonl")] == [1, 2]


@pytest.mark.slow
def test_python(enter):
    enter("python")
    done = python("parity.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"stopped after step (\d+)", done.stdout)[1]) < 80
    assert float(re.search(r"held-out reward (\S+)", done.stdout)[1]) > 0.9
    assert Path("model/config.json").exists()


@pytest.mark.slow
def test_lora(enter):
    enter("lora")
    done = python("adapters.py")
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = re.search(r"accuracy (\S+) without .* and (\S+)", done.stdout).groups()
    assert float(after) > float(before) + 0.3


@pytest.mark.slow
def test_reward_model(enter, smollm2):
    enter("reward_model")
    labels = {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    classifier = write_classifier(Path("classifier"), **labels)
    megarl(*command_in("cheerful.yaml"), f"reward.model.path={classifier}", "run.steps=1")
    (step,) = read_jsonl("runs/cheerful/metrics.jsonl")
    assert step["actor/grad_norm"] > 0
