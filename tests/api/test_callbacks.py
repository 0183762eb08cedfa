"""The events of a run, and stopping at each."""

from pathlib import Path

import pytest

from tests.support.processes import read_jsonl
from tests.support.runs import saved, train, write_inputs

CALLBACKS = """
import dataclasses, json

class Recorder:
    def record(self, event):
        fields = {k: v for k, v in vars(event).items() if k[0] != "_"}
        fields["samples"] = [dataclasses.asdict(s) for s in fields.get("samples", [])]
        if hasattr(event, "path"):
            fields["whole"] = (event.path / "manifest.json").exists()
        with open("events.jsonl", "a") as file:
            print(json.dumps({"kind": type(event).__name__, **fields}, default=str), file=file)
    on_start = on_samples = on_validation = on_step = on_save = record

def stopping(hook, step):
    stop = lambda self, event: event.stop() if event.step == step else None
    return type("Stop", (), {hook: stop})()

on_start, on_samples = stopping("on_start", 2), stopping("on_samples", 1)
on_save, on_validation = stopping("on_save", 2), stopping("on_validation", 3)
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs("return 1 if validating else score")
    Path("mine.py").write_text(CALLBACKS)


def test_each_event_comes_once_in_order_with_what_was_logged():
    settings = ["run={steps: 3, save_every: 2, eval_every: 2, keep_samples: true}"]
    settings += [
        "data.val=val.jsonl",
        "eval.before_training=true",
        "run.callbacks=mine.py:Recorder",
    ]
    train(*settings, ranks=2)
    events = read_jsonl("events.jsonl")
    order = " ".join(f"{event['kind'].removesuffix('Event')}{event['step']}" for event in events)
    assert order == (
        "Start0 Validation0 Samples1 Step1 Samples2 Validation2 Step2 Save2 "
        "Samples3 Validation3 Step3 Save3"
    )
    assert (events[0]["steps"], events[0]["config"]["run"]["save_every"]) == (3, 2)
    rows = read_jsonl("run/metrics.jsonl")
    for event in events:
        step = event["step"]
        if event["kind"] == "StepEvent":
            assert {"step": step} | event["metrics"] == rows[step]
        if event["kind"] == "ValidationEvent":
            assert event["metrics"]["val-core/held_out/reward/mean@1"] == 1
            assert event["metrics"].items() < rows[step].items()
        if event["kind"] == "SaveEvent":
            assert (Path(event["path"]).name, event["whole"]) == (f"step_{step}", True)
        if event["kind"] == "SamplesEvent":
            kept = read_jsonl(f"run/samples/step_{step}.jsonl")
            for sample, line in zip(event["samples"], kept, strict=True):
                assert sample.items() <= ({"left_out": False} | line).items()


def test_any_event_stops_the_run_after_its_step():
    settings = ["run={steps: 9, save_every: 2, eval_every: 3}", "data.val=val.jsonl"]
    for hook, step in (("on_samples", 1), ("on_save", 2), ("on_start", 2), ("on_validation", 3)):
        done = train(*settings, f"run.callbacks=mine.py:{hook}")
        assert f"stopped the run after step {step}" in done.stdout
        assert saved()[-1] == f"step_{step}"
        assert [row["step"] for row in read_jsonl("run/metrics.jsonl")] == [*range(1, step + 1)]


def test_a_bad_callback_is_refused_before_the_run_begins():
    assert "Did you mean Recorder" in train("run.callbacks=mine.py:Recoder", status=2).stderr
    assert not Path("run").exists()
