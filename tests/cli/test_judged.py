"""Whole runs with a group reward, a judge, left-out responses and mixed files."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from tests.support.judge import completion, judge_server
from tests.support.processes import megarl, python, read_jsonl
from tests.support.runs import write_rows

KEY = "sk-made-up-for-this-test"
SCRIPT = """
import json, sys
import megarl

def place(completions, completion_ids, **columns):
    assert len(completions) == 4 and all(completion_ids)
    return [0, 1, 2, 3]

def fourth(solution_strs, data_sources):
    return [1, 1, 1, "fails" if data_sources[0] == "small" else 1]

config = {
    "extends": "tiny",
    "data": {"train": ["large.jsonl", "small.jsonl"], "weights": [2, 1], "val": ["small.jsonl"]},
    "rollout": {"prompts_per_step": 3, "samples_per_prompt": 4},
    "reward": {"judge": {"url": sys.argv[1], "model": "big"}, "on_failure": "leave_out"},
    "eval": {"before_training": False, "samples_per_prompt": 4, "temperature": 1.0},
    "run": {"dir": "run", "steps": 2, "keep_samples": True},
}
rewards = [place, (fourth, 0.5), ("builtin:judge", 10)]
megarl.train(config, "reward.max_failed_share=0.3", reward=rewards, nproc=2)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_step(step, samples):
    Path("kept").mkdir(exist_ok=True)
    Path(f"kept/step_{step}.jsonl").write_text("".join(json.dumps(s) + "\n" for s in samples))


@pytest.mark.slow
def test_a_judged_run_on_two_replicas_trains_as_if_the_left_out_had_never_been(monkeypatch):
    monkeypatch.setenv("MEGARL_JUDGE_KEY", KEY)
    write_rows("large.jsonl", range(10, 22), "large")
    write_rows("small.jsonl", [77], "small")
    Path("script.py").write_text(SCRIPT)
    keys = []

    def answer(request):
        keys.append(request.key)
        if len(keys) == 1:
            return 429, {}, request.key
        return completion(f"Score: {request.material['prompt'][0]['content'][-1]}")

    with judge_server(answer) as url:
        done = python("script.py", url)
    assert done.returncode == 0, done.stderr
    assert keys == [f"Bearer {KEY}"] * (2 * 12 + 4 + 1)
    assert "It is left out" in done.stderr + done.stdout
    for path in Path("run").rglob("*"):
        assert path.is_dir() or KEY.encode() not in path.read_bytes(), path

    metrics = read_jsonl(Path("run/metrics.jsonl"))
    steps = [read_jsonl(Path(f"run/samples/step_{step}.jsonl")) for step in (1, 2)]
    for samples, row in zip(steps, metrics, strict=True):
        assert Counter(s["data_source"] for s in samples) == {"large": 8, "small": 4}
        lost = [(s["data_source"], s["member"]) for s in samples if s.get("left_out")]
        assert lost == [("small", 3)]
        scored = [s for s in samples if not s.get("left_out")]
        for sample in scored:
            digit = int([c for c in sample["prompt"] if c.isdigit()][-1])
            assert sample["reward"] == pytest.approx(sample["member"] + 0.5 + digit)
        assert row["critic/score/mean"] == pytest.approx(fmean(s["reward"] for s in scored))
        assert (row["reward/left_out"], row["reward/failed/error"]) == (1, 1)
        assert row["train-source/small/reward"] == pytest.approx(1 + 0.5 + 7)
        assert row["train-source/large/place/score"] == 1.5
        assert row["train-source/large/share"] == pytest.approx(2 / 3)
    assert metrics[-1]["val-core/small/reward/mean@4"] == pytest.approx(1 + 0.5 + 7)
    assert metrics[-1]["val-core/small/reward/pass@2"] == pytest.approx(5 / 3 + 0.5 + 7)

    # The first step comes without its left-out line. The third has nothing to train on.
    write_step(1, [s for s in steps[0] if not s.get("left_out")])
    write_step(2, steps[1])
    write_step(3, [s | {"left_out": s["member"] > 0} for s in steps[1]])
    write_step(4, [s | {"left_out": True} for s in steps[1]])
    settings = ["rollout.replay=kept", "data.val=[]", "run.dir=again", "run.steps=4"]
    megarl("train", "tiny", *settings)
    again = read_jsonl(Path("again/metrics.jsonl"))
    for tag in ("actor/grad_norm", "critic/advantages/max", "critic/score/mean"):
        assert [row[tag] for row in again[:2]] == pytest.approx([row[tag] for row in metrics], 1e-3)
    assert ["actor/grad_norm" in row for row in again] == [True, True, False, False]
    assert Path("again/checkpoints").is_dir()
    megarl("report", "again")


ABSTAINS = """
async def compute_score(completions, prompts):
    return [None if prompts[0] == "77" else place for place in range(len(completions))]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm.name=ppo", "algorithm.kl.coef=0.1"],
        ["rollout.max_staleness=1", "algorithm.dynamic_sampling.metric=score"],
    ],
    ids=["ppo", "stale"],
)
def test_a_mixture_resumes_past_steps_that_have_no_reward(settings):
    write_rows("large.jsonl", range(10, 22), "large")
    write_rows("small.jsonl", [77], "small")
    Path("mine.py").write_text(ABSTAINS)
    command = ["train", "tiny", "data.train=[large.jsonl, small.jsonl]", "data.weights=[1, 1]"]
    command += ["data.val=small.jsonl", "data.shuffle=false", "reward.function=mine.py"]
    command += ["rollout.prompts_per_step=1", "run.dir=run", "run.keep_samples=true", *settings]
    megarl(*command, "run.steps=2", ranks=2)
    megarl(*command, "run.steps=4", ranks=2)
    steps = [read_jsonl(Path(f"run/samples/step_{step}.jsonl")) for step in (1, 2, 3, 4)]
    prompts = ["".join(filter(str.isdigit, samples[0]["prompt"])) for samples in steps]
    is_filtered = "rollout.max_staleness=1" in settings
    assert sorted(prompts) == ["10", "11", *(["12", "13"] if is_filtered else ["77", "77"])]
    rows = [row for row in read_jsonl(Path("run/metrics.jsonl")) if "training/global_step" in row]
    assert ["actor/grad_norm" in row for row in rows] == [prompt != "77" for prompt in prompts]
