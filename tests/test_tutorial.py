"""docs/tutorial.md, followed as it is written."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megarl.config.load import load_config
from tests.support.processes import ROOT, environment, read_jsonl

ON_A_CPU, _, ON_GPUS = (ROOT / "docs/tutorial.md").read_text().partition("## On 8 GPUs")
# The output after which the reader presses Ctrl-C, by a command's comment.
INTERRUPTS = {"after step 2": "step 2/", "Ctrl-C ends it": "http://localhost"}


@pytest.fixture(autouse=True)
def _listings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for listing, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", ON_A_CPU + ON_GPUS, re.DOTALL):
        Path(name).write_text(listing)


def commands(text):
    return "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()


def run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    cue = next((cue for comment, cue in INTERRUPTS.items() if comment in command), None)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A background job would pass on that it ignores Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    env = environment(PATH=path, PYTHONUNBUFFERED="1")
    output = ""
    with subprocess.Popen(["bash", "-c", f"exec {command}"], env=env, **options) as process:
        for line in process.stdout:
            output += line
            if cue and cue in line:
                process.send_signal(signal.SIGINT)
    assert not cue or cue in output, output
    statuses = [0, 130] if cue else [0]
    if command.startswith("tensorboard"):  # it prints its address before it catches Ctrl-C
        statuses.append(-signal.SIGINT)
    assert process.returncode in statuses, output
    return output


def test_the_recipe_for_gpus_loads():
    assert load_config("large.yaml").reward.function == "reward.py"


@pytest.mark.slow
def test_the_model_learns_and_answers_in_transformers(smollm2):
    outputs = {" ".join(command.split()[:2]): run(command) for command in commands(ON_A_CPU)}
    assert "Do sums.<|im_end|>" in outputs["megarl data"]
    scores = [line for line in outputs["megarl score"].splitlines() if line.startswith("{")]
    assert [json.loads(line)["score"] for line in scores] == [1, 0]
    assert "resuming after step 2" in outputs["megarl train"]
    steps = read_jsonl("runs/sums/metrics.jsonl")
    tag = "val-core/default/reward/mean@1"
    assert steps[0][tag] < 0.4
    assert steps[6][tag] > 0.7
    assert "pass@2" in outputs["megarl eval"]
    assert re.search(r"\b13\W*$", outputs["python ask.py"])
