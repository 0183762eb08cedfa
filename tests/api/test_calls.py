"""Whole calls of the API, from real scripts."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from megarl.cluster.local import LOOPBACK, free_port
from tests.support.processes import environment, python, read_jsonl
from tests.support.runs import saved

START = """
import contextlib, io, json, os, signal, sys
import megarl

config = {
    "extends": "tiny",
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4},
    "eval": {"before_training": False},
    "run": {"dir": "run", "steps": 3},
}
rows = [{"prompt": str(n), "answer": n} for n in range(10, 20)]
def make_reward(offset):
    return lambda ground_truth, solution_str: offset + ground_truth + len(solution_str) % 2 / 4
given = {"reward": make_reward(100), "train_data": rows, "val_data": rows[:2]}
"""
NOTEBOOK = """
class StopAtTwo:
    def on_step(self, event):
        if event.step == 2:
            event.stop()

def refuse(*_):
    raise AssertionError("a signal handler was set")
signal.signal = signal.set_wakeup_fd = refuse

with contextlib.redirect_stdout(io.StringIO()) as cell:
    first = megarl.train(config, callbacks=[StopAtTwo()], **given)
second = megarl.train(config, **given)
scores = megarl.evaluate(config, f"model.path={second.dir}", **given | {"reward": make_reward(200)})
found = {"cell": cell.getvalue(), "first": first.metrics, "second": second.metrics}
found |= {"scores": scores, "dir": str(second.dir), "torch": "torch" in sys.modules}
megarl.export(second.dir, "model", dtype="bfloat16")
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(text):
    Path("script.py").write_text(START + text)
    return "script.py"


def test_a_notebook_trains_stops_resumes_evaluates_and_exports(tmp_path):
    """Code from `-c` has no file, as a notebook's has none."""
    (tmp_path / "tmp").mkdir()
    done = python("-c", START + NOTEBOOK, TMPDIR=str(tmp_path / "tmp"))
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(Path("found.json").read_text())
    assert "a callback has stopped the run after step 2" in found["cell"]
    assert "resuming after step 2" in done.stdout
    assert "warning" not in done.stderr
    assert [row["step"] for row in found["first"]] == [1, 2]
    assert found["second"][:2] == found["first"]
    assert found["second"] == read_jsonl(Path(found["dir"], "metrics.jsonl"))
    assert all(110 <= row["critic/score/mean"] < 120 for row in found["second"])
    # The mean of answers 10 and 11, and up to a quarter for the length.
    tag = "val-core/default/reward/mean@1"
    assert 110.5 <= found["second"][-1][tag] <= 110.75
    assert found["scores"][tag] == found["second"][-1][tag] + 100
    assert not found["torch"]
    assert json.loads(Path("model/config.json").read_text())["dtype"] == "bfloat16"
    assert not list((tmp_path / "tmp").glob("megarl-*"))


FAILING = """
class Failing:
    def on_step(self, event):
        print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
        raise LookupError("a bug in a callback")

try:
    megarl.train(config, "parallel.tp=3", **given, nproc=2)
except megarl.InputError as error:
    print("refused:", error)
try:
    megarl.train(config, callbacks=[Failing], **given, nproc=2)
except megarl.RunError as error:
    print("failed:", error)
"""


@pytest.mark.slow
def test_errors_of_several_ranks_reach_the_script():
    done = python(script(FAILING))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "parallel.tp" in done.stdout.partition("refused:")[2].splitlines()[0]
    assert done.stdout.count(" of 2\n") == done.stdout.count("rank 0 of 2\n") == 1
    assert "LookupError: a bug in a callback" in done.stdout.partition("failed:")[2]
    assert saved() == ["step_1"]


TWICE = """
for steps in (1, 2):
    run = megarl.train(config, f"run.steps={steps}", "parallel.tp=2", **given)
print("rank", os.environ["RANK"], "has steps", [row["step"] for row in run.metrics])
"""


@pytest.mark.slow
def test_under_torchrun_each_process_joins_as_its_rank_twice():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = python(*torchrun, f"--master-port={free_port()}", script(TWICE), **LOOPBACK)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("2 cpu rank(s)") == 2
    assert all(f"rank {rank} has steps [1, 2]" in done.stdout for rank in (0, 1))


ENDLESS = """
try:
    megarl.train(config, "run.steps=100000", **given)
except KeyboardInterrupt:
    print("interrupted with", os.listdir("run/checkpoints"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_saves_when_its_script_is_interrupted_or_killed(number, tmp_path):
    command = [sys.executable, script(ENDLESS)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell's background job ignores SIGINT, and its children would too.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment(TMPDIR=str(tmp_path)), **options) as process:
        next(line for line in process.stdout if line.startswith("step      2/"))
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        rest = process.stdout.read()
    (checkpoint,) = saved()
    if number == signal.SIGINT:
        assert f"interrupted with ['{checkpoint}']" in rest
    deadline = time.monotonic() + 30
    while any(map(_lives, children)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
