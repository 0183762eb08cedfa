"""A release's run directories resume, replay, export and report, and give its figures.

The functions in `own.py` name every released keyword, so these runs pin those too.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.release.record import REPLAYS, replay
from tests.support.processes import megarl, read_jsonl

CLOCKED = ("timing_s/", "perf/", "checkpoint/", "memory/")
# Tags of the step in which a background save happens to end, or of a wait that happens to occur.
OCCASIONAL = ("checkpoint/", "timing_s/save_checkpoint")


def assert_same_steps(found, released):
    assert [line["step"] for line in found] == [line["step"] for line in released]
    for ours, theirs in zip(found, released, strict=True):
        assert {
            tag for tag in theirs.keys() - ours.keys() if not tag.startswith(OCCASIONAL)
        } == set()
        figures = {tag: value for tag, value in theirs.items() if not tag.startswith(CLOCKED)}
        assert {tag: ours[tag] for tag in figures} == pytest.approx(figures, rel=1e-3, abs=2e-5)


def assert_same_samples(found, released):
    for ours, theirs in zip(read_jsonl(found), read_jsonl(released), strict=True):
        assert ours["logprobs"] == pytest.approx(theirs.pop("logprobs"), abs=1e-3)
        assert {field: ours[field] for field in theirs} == theirs


def test_a_checkpoint_resumes_as_the_release_went_on(release):
    done = megarl("train", "ppo.yaml", "run.keep_checkpoints=1")
    assert "resuming after step 4" in done.stdout
    assert "warning" not in done.stderr
    assert_same_steps(read_jsonl("ppo/metrics.jsonl"), read_jsonl(release / "ppo/metrics.jsonl"))
    assert_same_samples("ppo/samples/step_6.jsonl", release / "ppo/samples/step_6.jsonl")
    kept = sorted(path.name for path in Path("ppo/checkpoints").iterdir())
    assert kept == ["step_2", "step_6"]  # the best is the release's
    assert "step 2 (validation score" in megarl("export", "ppo", "best", "--best").stdout


def test_a_new_run_repeats_the_release(release):
    megarl("train", "ppo.yaml", "run.dir=new")
    found = read_jsonl("new/metrics.jsonl")
    released = read_jsonl(release / "ppo/metrics.jsonl")
    assert_same_steps(found, released)
    assert set().union(*released) - set().union(*found) == set()


def test_dynamic_sampling_repeats_the_release(release):
    megarl("train", "dapo.yaml")
    assert_same_steps(read_jsonl("dapo/metrics.jsonl"), read_jsonl(release / "dapo.jsonl"))


def test_a_backlog_resumes_with_each_prompt_once(release):
    state = json.loads(Path("async/checkpoints/step_4/state.json").read_text())
    assert state["trainer"]["prompts"]["pending"]
    done = megarl("train", "async.yaml")
    assert "resuming after step 4" in done.stdout
    assert "warning" not in done.stderr

    def prompts(run):
        samples = [sample for path in run.glob("samples/*") for sample in read_jsonl(path)]
        return sorted((sample["group"], sample["prompt_ids"]) for sample in samples)

    assert prompts(Path("async")) == prompts(release / "async")
    found = read_jsonl("async/metrics.jsonl")[4:]
    released = read_jsonl(release / "async/metrics.jsonl")[4:]
    lost = set().union(*released) - set().union(*found)
    assert {tag for tag in lost if not tag.startswith(OCCASIONAL)} == set()


@pytest.mark.parametrize("name", REPLAYS)
def test_kept_samples_replay_to_the_same_losses_and_gradients(release, name):
    megarl(*replay(name))
    found = read_jsonl(f"replay_{name}/metrics.jsonl")
    assert_same_steps(found, read_jsonl(release / f"replay_{name}.jsonl"))


def test_a_checkpoint_exports_the_same_model(release):
    megarl("export", "ppo", "again")
    assert {path.name for path in Path("again").iterdir()} == {
        path.name for path in Path("exported").iterdir()
    }
    (shard,) = Path("exported").glob("*.safetensors")
    found = load_file(Path("again", shard.name))
    torch.testing.assert_close(found, load_file(shard), rtol=0, atol=0)


def test_run_directories_report(release):
    done = megarl("report", "ppo", "async")
    assert "warning" not in done.stderr
    assert "A is " in done.stdout
    assert "<svg" in Path("async/comparison.html").read_text()
