"""Bad input ends in one plain message, before torch is imported or a file is written."""

import pytest

from tests.support.processes import python


def run(*arguments, cwd=None):
    done = python("-X", "importtime", "-m", "megarl", *arguments, cwd=cwd)
    lines = done.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert "typer" in imported
    assert "torch" not in imported
    return done, "\n".join(line for line in lines if not line.startswith("import time"))


@pytest.mark.parametrize("command", [[], ["train"], ["verify"]])
def test_help(command):
    done, _ = run(*command, "--help")
    assert done.returncode == 0
    assert "Usage: megarl" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tinny", "Did you mean tiny?"),
        ("train tiny rollout.temprature=1", "Did you mean rollout.temperature?"),
        ("train tiny data.train=absent.jsonl", "absent.jsonl can't be read"),
        ("train tiny data.train=[]", "data.train is empty"),
        ("train tiny model.path=./absent", "neither a folder nor a name"),
        ("train tiny reward.function=absent.py:f", "is no Python file"),
        ("train tiny run.dir=/dev/null/run", "not a folder that can be written"),
        ("train tiny run.profile=41", "the run has 40"),
        ("train tiny algorithm.old_logprobs=engine rollout.top_k=5", "renormalise"),
        ("train tiny rollout.replay=.", "has no step_N.jsonl"),
        ("verify tiny --nproc 3 parallel.tp=3", "parallel.tp=1 parallel.cp=3"),
    ],
)
def test_refusal(tmp_path, arguments, message):
    done, text = run(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert text.startswith("error: ")
    assert message in text
    assert not done.stdout
    assert not list(tmp_path.iterdir())
