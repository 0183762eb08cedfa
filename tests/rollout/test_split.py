"""Replicas in a real, private Ray, fed over gloo."""

import pytest

from megarl.cluster.ray_connect import QUIET, quiet_home
from tests.support import split
from tests.support.processes import megarl, read_jsonl

SMALL = ["rollout={prompts_per_step: 4, samples_per_prompt: 4}", "memory.bucket_mib=0.1"]
SMALL += ["run={keep_samples: true, save_every: 0}"]


@pytest.fixture(autouse=True)
def _quiet(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for name, value in (QUIET | quiet_home(tmp_path)).items():
        monkeypatch.setenv(name, value)


def train(run, *settings, **options):
    return megarl("train", "tiny", f"run.dir={run}", *SMALL, *settings, **options)


@pytest.mark.slow
def test_without_staleness_it_trains_as_colocated_though_rewards_are_lost(tmp_path):
    runs, steps = (tmp_path / "split", tmp_path / "colocated"), "run.steps=3"
    settings = ["rollout.gpus=2", "rollout.tp=2", "reward.nodes=all"]
    done = train(runs[0], steps, *settings, ranks=2, before=split.kill_in_update(1, split.SCORER))
    assert done.stderr.count("the reward workers on 127.0.0.1 were lost") == 1
    train(runs[1], steps)
    for step in (1, 2, 3):
        ours, theirs = (read_jsonl(run / f"samples/step_{step}.jsonl") for run in runs)
        for a, b in zip(ours, theirs, strict=True):
            assert a.pop("logprobs") == pytest.approx(b.pop("logprobs"), abs=2e-3)
            assert a == b
    ours, theirs = (read_jsonl(run / "metrics.jsonl") for run in runs)
    assert len(ours) == 4
    for a, b in zip(ours, theirs, strict=True):
        tags = [tag for tag in b if tag.startswith(("val-core", "actor/grad_norm"))]
        assert tags and [a[t] for t in tags] == pytest.approx([b[t] for t in tags], rel=2e-3)


def test_killed_replicas_come_back_and_no_prompt_is_lost(tmp_path):
    """Both die, one of them as it takes weights. Only their successors can finish the run."""
    kills = split.all_of(split.kill_in_update(1), split.kill_in_transfer(2))
    settings = ["rollout.gpus=2", "rollout.max_staleness=2", "run.steps=8", "data.val=[]"]
    settings.append("rollout.samples_per_replica=6")  # so that groups wait meanwhile
    done = train(run := tmp_path / "run", *settings, ranks=2, before=kills)
    assert done.stderr.count("starts again") == 2 and "is back" in done.stdout
    assert "Traceback" not in done.stderr
    assert split.check_samples(run, steps=8, prompts=4, size=4, bound=2) > 0
    assert read_jsonl(run / "metrics.jsonl")[-1]["rollout/replica_restarts"] == 2


@pytest.mark.slow
def test_experts_reach_a_replica_that_dies_among_them_and_routes_come_back(tmp_path):
    model = ["model.path=builtin:tiny-moe", "data.val=[]", "memory.bucket_mib=8", "run.steps=3"]
    settings = ["parallel.ep=2", "rollout.gpus=2", "rollout.tp=2"]
    run = tmp_path / "run"
    in_second_sync = split.kill_among_experts(16)  # a sync has 4 layers of 3 matrices
    done = train(run, *model, *settings, ranks=2, before=in_second_sync)
    assert done.stderr.count("starts again") == 1 and "Traceback" not in done.stderr
    steps = read_jsonl(run / "metrics.jsonl")
    assert [step["experts/replayed_ratio"] for step in steps] == [1, 1, 1]
    assert max(step["training/rollout_logprob_gap"] for step in steps) < 1e-4

    (run / "samples/step_3.routes.safetensors").unlink()
    done = train(tmp_path / "replay", *model, f"rollout.replay={run}")
    assert "1 of the 3 replayed step(s) have no routes, starting with step_3" in done.stderr
    replayed = read_jsonl(tmp_path / "replay/metrics.jsonl")
    assert [step["experts/replayed_ratio"] for step in replayed] == [1, 1, 0]
    for ours, theirs in zip(replayed, steps, strict=True):
        assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=2e-3)


def test_reward_nodes_need_a_cluster(tmp_path):
    done = train(tmp_path / "run", "reward.nodes=2", status=2)
    assert "reward.nodes=2 needs a Ray cluster" in done.stderr
