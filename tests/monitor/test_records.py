"""What a run writes for people to read, and that a failure to write never ends it."""

import errno
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from megarl.config.load import load_config
from megarl.monitor.guard import LogGuard
from megarl.monitor.run_dir import RunDirectory
from tests.support.processes import megarl, read_jsonl
from tests.support.runs import saved, train, write_inputs, write_reward, write_rows


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def test_kept_samples_have_their_text_and_every_score():
    write_rows("val.jsonl", [77, 78, 79], "held_out")
    write_reward("return {'score': solution_str.count('1'), 'letters': len(solution_str)}")
    keep = ["run.keep_samples=true", "eval={keep_samples: true, samples_per_prompt: 2}"]
    train("run.steps=1", "data.val=val.jsonl", "eval.temperature=1", *keep, ranks=2)

    trained = read_jsonl("run/samples/step_1.jsonl")
    assert [(s["group"], s["member"]) for s in trained] == [divmod(n, 4) for n in range(8)]
    assert {s["data_source"] for s in trained} == {"digits"}
    validated = read_jsonl("run/validation/step_1.jsonl")
    assert [s["prompt"][-2:] for s in validated] == ["77", "77", "78", "78", "79", "79"]
    assert validated[2]["row"].endswith("val.jsonl, line 2")
    for sample in trained + validated:
        assert sample["reward"] == sample["response"].count("1")
        assert sample["extras"] == {"letters": len(sample["response"])}

    again = megarl("score", "run/validation/step_1.jsonl", "reward.function=reward.py")
    scores = [json.loads(line)["score"] for line in again.stdout.splitlines()]
    assert scores == [sample["reward"] for sample in validated]

    settings = ["data.val=val.jsonl", "eval={samples_per_prompt: 2, temperature: 1.0}"]
    megarl("eval", "recipe.yaml", "model.path=run", *settings, "--samples", "out/eval.jsonl")
    assert [s["response"] for s in read_jsonl("out/eval.jsonl")] == [
        s["response"] for s in validated
    ]
    refused = megarl("eval", "recipe.yaml", *settings, "--samples", "out/eval.jsonl", status=2)
    assert "exists" in refused.stderr


def _fill_the_disk_after_a_step():
    """From then on, writing any record of the run fails."""
    import torch

    from megarl.cluster.pulse import Pulse

    enter = Pulse.enter
    real_open = Path.open

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if "r" in mode or "checkpoints" in path.parts:
            return real_open(path, mode, *arguments, **options)
        path.touch()
        return real_open(Path("/dev/full"), mode, *arguments, **options)

    def entering(self, label):
        enter(self, label)
        if label == "step 2 gen":
            Path.open = open_on_full_disk
            torch.profiler.profile.export_chrome_trace = no_room

    Pulse.enter = entering


def test_a_full_disk_ends_no_run_and_the_end_says_what_is_missing():
    done = train("run={keep_samples: true, profile: 3}", before=_fill_the_disk_after_a_step)
    assert saved() == ["step_4"]
    losses = done.stderr.splitlines()[-1]
    for record in ("the metrics", "the samples", "the TensorBoard events"):
        assert f"{record} of steps 2 to 4" in losses
    assert "profile of step 3" in losses
    assert done.stderr.count("the metrics of step") == 2  # at the first failure, and at the end
    assert [path.name for path in Path("run/samples").iterdir()] == ["step_1.jsonl"]


def _break_wandb():
    def fail(*arguments, **options):
        raise ConnectionError("the service is down")

    run = SimpleNamespace(log=fail, finish=fail, define_metric=lambda *_, **__: None)
    sys.modules["wandb"] = SimpleNamespace(init=lambda **options: run)


def test_odd_numbers_and_a_broken_logger_end_no_run():
    write_reward("return {'score': 0.7 + 0.1 if call % 2 else 0.8, 'a\\ud800': 1e300}")
    done = train("run.wandb_project=mine", before=_break_wandb)
    assert "the W&B log of steps 1 to 4" in done.stderr
    assert len(read_jsonl("run/metrics.jsonl")) == 4


def test_what_is_written_late_is_not_missing(capsys):
    guard = LogGuard()
    for what, step in [("a", 1), ("a", 2), ("a", 5), ("b", 5)]:
        with guard.writing(what, step):
            raise OSError
    assert capsys.readouterr().err.count("warning") == 3
    guard.recovered("b")
    assert guard.losses() == "These were never written: a of steps 1 to 2, 5."


def test_wandb_gets_the_steps_that_a_resume_repeats(monkeypatch, tmp_path):
    rows, axes = [], {}

    def log(row, step=None):
        if step is None or step >= len(rows):  # W&B drops an earlier step
            rows.append(row)

    def define_metric(name, step_metric):
        axes[name] = step_metric

    run = SimpleNamespace(log=log, define_metric=define_metric)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **options: run))
    config = load_config("tiny", ["run.wandb_project=mine"])
    for attempt, steps in enumerate([(1, 2, 3), (2, 3)]):
        directory = RunDirectory(tmp_path, config, steps[0] - 1, LogGuard())
        for step in steps:
            directory.scalars(step, {"attempt": attempt})
    assert {row[axes["*"]]: row["attempt"] for row in rows} == {1: 0, 2: 1, 3: 1}
