"""Real vLLM, Ray and NCCL, with the trainer and the replicas all on the first GPU."""

import pytest

from megarl.cluster.ray_connect import QUIET
from tests.support import split
from tests.support.processes import megarl, read_jsonl

STEPS = 12
SETTINGS = ["memory={offload: none, kv_cache_gib: 0.1, bucket_mib: 0.1}", "data.val=[]"]
SETTINGS += [f"run={{steps: {STEPS}, keep_samples: true, save_every: 0, stall_minutes: 4}}"]
EAGER = "rollout.vllm={enforce_eager: true, disable_custom_all_reduce: true}"
# Each of the first replicas dies, so only a restarted one can finish the run.
CASES = {
    "two_replicas": (["rollout.gpus=2"], [split.kill_in_update(2), split.kill_in_update(4)]),
    "tp2": (["rollout.gpus=2", "rollout.tp=2", EAGER], [split.kill_in_update(3)]),
    "in_transfer": (["rollout.gpus=1", EAGER], [split.kill_in_transfer(3)]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_killed_replica_comes_back(case, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for name, value in (QUIET | {"MEGARL_SHARE_GPU": "1", "NCCL_IB_DISABLE": "1"}).items():
        monkeypatch.setenv(name, value)
    settings, kills = CASES[case]
    arguments = [f"run.dir={tmp_path}", "rollout.max_staleness=2", *SETTINGS, *settings]
    done = megarl("train", "tiny", *arguments, before=split.all_of(*kills))
    print(done.stdout, done.stderr)
    steps = read_jsonl(tmp_path / "metrics.jsonl")
    gaps = [step.get("training/rollout_logprob_gap") for step in steps]
    print("gaps", gaps, "most lag", split.check_samples(tmp_path, STEPS, 16, 8, bound=2))
    assert "is back" in done.stdout and steps[-1]["rollout/replica_restarts"] == len(kills)
    assert gaps[0] < 0.03
