"""Whole runs, interrupted."""

import fcntl
import json
import random
import shutil
import signal
import time
from collections import Counter
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests.support import faults
from tests.support.faults import at
from tests.support.processes import megarl, read_jsonl
from tools.check_resume import RUNS, outcome

KILLED, TERM, USR1 = -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGUSR1
SMALL = ["data.val=[]", "rollout={prompts_per_step: 2, samples_per_prompt: 4}"]


def train(run, *settings, **options):
    return megarl("train", "tiny", f"run.dir={run}", *settings, **options)


def saved(run):
    return sorted(path.name for path in run.glob("checkpoints/step_*"))


def board_steps(run, tag):
    events = [e for file in run.glob("tensorboard/*") for e in EventFileLoader(str(file)).Load()]
    return Counter(e.step for e in events for value in e.summary.value if value.tag == tag)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one_does(name, tmp_path):
    whole, broken, settings = tmp_path / "whole", tmp_path / "broken", [*RUNS[name], "run.steps=9"]
    train(whole, *settings)
    in_save = at("step 3 save_checkpoint", faults.kill_in_save, broken, 2)
    train(broken, *settings, before=in_save, status=KILLED)
    assert saved(broken) == ["step_1"]  # though only one is kept
    soon = at("step 6 pack", faults.send_later, signal.SIGKILL, random.Random(name).random() / 5)
    assert "resuming after step 1" in train(broken, *settings, before=soon, status=KILLED).stdout
    train(broken, *settings)
    assert outcome(broken) == outcome(whole)
    assert board_steps(broken, "actor/lr") == dict.fromkeys(range(1, 10), 1)
    assert not list(broken.glob("checkpoints/.*"))


def test_a_signal_to_one_rank_saves_on_all_wherever_they_are(tmp_path, monkeypatch):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    settings = [*RUNS["grpo"], "run={steps: 6, save_every: null, keep_checkpoints: 9}"]
    train(whole, *settings, ranks=2)
    monkeypatch.setenv("MEGARL_STATUS_FILE", str(tmp_path / "status"))
    generating = at("step 3 gen", faults.send_and_hang, signal.SIGUSR1, rank=1)
    done = train(broken, *settings, ranks=2, before=generating, status=USR1)
    assert f"stopped by SIGUSR1; saved {broken}/checkpoints/step_2" in done.stderr
    assert (tmp_path / "status").read_text().split("\n") == ["saved 2", "stopped", "stopped", ""]
    validating = at("step 6 testing", faults.send_and_hang, signal.SIGTERM)
    train(broken, *settings, ranks=2, before=validating, status=TERM)
    assert saved(broken)[-1] == "step_6"
    assert read_jsonl(broken / "metrics.jsonl")[-1]["step"] == 5
    train(broken, *settings, ranks=2)
    assert outcome(broken) == outcome(whole)


def _hang_up():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    at("step 1 gen", faults.lose_readers)()
    at("step 3 gen", faults.send_and_hang, signal.SIGHUP)()


def test_a_run_outlives_its_readers_and_saves_on_a_hangup(tmp_path):
    train(tmp_path, *SMALL, before=_hang_up, status=128 + signal.SIGHUP)
    assert saved(tmp_path) == ["step_2"]


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("finished"), *SMALL, "run={steps: 3, save_every: 1}")
    return run


@pytest.fixture
def run(_finished, tmp_path):
    return shutil.copytree(_finished, tmp_path / "run")


def test_a_damaged_checkpoint_is_named_and_a_changed_setting_is_told(run):
    largest = max(run.glob("checkpoints/step_3/*.distcp"), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1] + b"?")
    done = train(run, *SMALL, "run.steps=4", "optimizer.lr=1e-4", "memory.recompute=full")
    assert f"step_3 is damaged: {largest.name}" in done.stderr
    assert "experiment: optimizer.lr was 0.003 and is 0.0001; run.steps was 3 and is 4\n" in (
        done.stderr
    )
    assert "resuming after step 2" in done.stdout
    assert saved(run) == ["step_1", "step_2", "step_3", "step_4"]
    assert [line["step"] for line in read_jsonl(run / "metrics.jsonl")] == [1, 2, 3, 4]


def test_the_saved_config_is_the_same_experiment(_finished):
    done = megarl("train", _finished / "config.yaml")
    assert "step_3 is the end of this run" in done.stdout
    assert "experiment" not in done.stderr


@pytest.mark.parametrize(
    ("first", "then", "groups"),
    [
        (["run.epochs=1"], ["run.epochs=2"], 20),  # after a step of two
        (
            ["data.drop_last=true", "run.steps=3"],
            ["rollout.prompts_per_step=3", "run={steps: null, epochs: 2}"],
            16,
        ),
    ],
)
def test_a_longer_run_has_each_prompt_once_an_epoch(first, then, groups, tmp_path):
    rows = (json.dumps({"prompt": f"{n} + 1", "answer": "1"}) for n in range(10))
    (file := tmp_path / "ten.jsonl").write_text("\n".join(rows))
    settings = [*SMALL, f"data.train={file}", "reward.function=null", "rollout.prompts_per_step=4"]
    settings += ["run={steps: null, keep_samples: true}", "data.shuffle=false", *first]
    train(tmp_path, *settings)
    train(tmp_path, *settings, *then)
    samples = [s for path in tmp_path.glob("samples/step_*") for s in read_jsonl(path)]
    prompts = {s["group"]: tuple(s["prompt_ids"]) for s in samples}
    assert sorted(prompts) == list(range(groups)) and len(samples) == 4 * groups
    assert set(Counter(prompts.values()).values()) == {2}


def test_a_named_checkpoint_starts_a_run_once(run):
    back = [*SMALL, "run.steps=2", f"run.resume={run}/checkpoints/step_1"]
    assert "resuming after step 1" in train(run, *back).stdout
    assert saved(run / "earlier/1") == ["step_2", "step_3"]
    assert len(read_jsonl(run / "earlier/1/metrics.jsonl")) == 3
    assert "step_2 is the end of this run" in train(run, *back).stdout


def test_a_requeue_does_not_start_afresh_again(run, monkeypatch):
    afresh = [*SMALL, "run={steps: 1, resume: false}"]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # as if its first attempt had died at once
    (run / "report.html").write_text("of the earlier run")
    assert "held an earlier run" in train(run, *afresh).stdout
    assert list(run.rglob("report.html")) == [run / "earlier/1/report.html"]
    assert "step_1 is the end of this run" in train(run, *afresh).stdout


def _fail_during_a_slow_save(number):
    from megarl.checkpoint.writer import Writer

    write = Writer.write
    Writer.write = lambda *arguments: time.sleep(1.5) or write(*arguments)

    def fail():
        if number:
            faults.send(number)
            time.sleep(0.7)
        raise ConnectionError("the judge is gone")

    at("step 3 gen", fail)()


@pytest.mark.parametrize(
    ("number", "every", "status"), [(0, 2, 1), (0, 9, 1), (signal.SIGTERM, 9, TERM)]
)
def test_an_error_lets_a_save_end(number, every, status, tmp_path):
    before = partial(_fail_during_a_slow_save, number)
    train(tmp_path, *SMALL, f"run.save_every={every}", before=before, status=status)
    assert saved(tmp_path) == ["step_2"]


def test_a_wrong_best_metric_is_refused_before_training(tmp_path):
    done = train(tmp_path, "run.best_metric=val-core/parity/acc/mean", status=2)
    assert "Did you mean val-core/parity/acc/mean@1?" in done.stderr


def test_what_can_not_be_resumed_is_refused_and_nothing_moves(run, tmp_path):
    from megarl.locations import model_folder

    before = outcome(run)
    other = shutil.copytree(model_folder("builtin:tiny"), tmp_path / "other")
    weights = next(other.glob("*.safetensors"))
    content = weights.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    weights.write_bytes(content[:start] + bytes(len(content) - start))
    refused = partial(train, run, *SMALL, "run.steps=4", status=2)
    assert "another model (builtin:tiny; they differ in weights)" in (
        refused(f"model.path={other}").stderr
    )
    assert "has no critic" in refused("algorithm.name=ppo").stderr
    with (run / ".lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "is in use by process" in refused(before=_impatient).stderr
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    assert "No checkpoint in" in refused().stderr
    assert outcome(run) == before


def _impatient():
    from megarl.cluster import preflight

    preflight.LOCK_SECONDS = 0.3
