"""Whole runs with partial rollouts."""

import signal

import numpy as np
import pytest

from tests.support import faults
from tests.support.processes import megarl, read_jsonl

# Long and ragged responses, so that they are still under way when a step has enough.
RAGGED = [
    "rollout={prompts_per_step: 3, samples_per_prompt: 2, max_response_tokens: 110}",
    "rollout.max_staleness=2",
    "optimizer.lr=1e-3",
    "run={steps: 8, keep_samples: true, eval_every: 3}",
    "eval.max_response_tokens=2",
]


@pytest.fixture(scope="module")
def talkative(tmp_path_factory):
    """The tiny model, with stops that are rare."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from megarl.locations import model_folder

    source, folder = model_folder("builtin:tiny"), tmp_path_factory.mktemp("talkative")
    model, tokenizer = (x.from_pretrained(source) for x in (AutoModelForCausalLM, AutoTokenizer))
    model.config.max_position_embeddings = 256
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = -0.15
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("ranks", "keep"), [(2, False), (1, True)])
def test_across_a_kill_the_bound_holds_and_each_prompt_trains_once(
    ranks, keep, talkative, tmp_path
):
    train = ["train", "tiny", f"run.dir={tmp_path}", f"model.path={talkative}", *RAGGED]
    train += [f"rollout.keep_kv_cache={keep}"]
    stop = faults.at("step 5 gen", faults.send_and_hang, signal.SIGTERM)
    megarl(*train, ranks=ranks, before=stop, status=128 + signal.SIGTERM)
    assert "resuming after step 4" in megarl(*train, ranks=ranks).stdout
    steps = [read_jsonl(tmp_path / f"samples/step_{n}.jsonl") for n in range(1, 9)]
    assert sorted(s["group"] for step in steps for s in step) == sorted([*range(24)] * 2)
    lags = [n - s["versions"][0] for n, step in enumerate(steps) for s in step]
    assert min(lags) == 0 < max(lags) <= 2
    assert any(s["versions"][0] < s["versions"][1] for step in steps for s in step)
    lines = read_jsonl(tmp_path / "metrics.jsonl")[1:]
    # Only fresh tokens count in the gap, and only the others need a weight.
    assert max(line.get("training/rollout_logprob_gap", 0) for line in lines) < 1e-4
    stale = [line for line in lines if "staleness/logprob_gap" in line]
    assert stale and np.median([line["staleness/logprob_gap"] for line in stale]) > 1e-3
    assert all(line["rollout_corr/rollout_is_mean"] != 1 for line in stale)


def test_dynamic_sampling_replaces_dull_groups_ahead_of_their_step(tmp_path):
    settings = ["algorithm.name=dapo", "rollout={prompts_per_step: 4, max_staleness: 1}"]
    settings += ["run={steps: 8, keep_samples: true}", "data.val=[]"]
    megarl("train", "tiny", f"run.dir={tmp_path}", *settings)
    lines = read_jsonl(tmp_path / "metrics.jsonl")
    steps = [read_jsonl(tmp_path / f"samples/step_{line['step']}.jsonl") for line in lines]
    assert min(line.get("train/informative_ratio", 1) for line in lines) < 1
    for n, step in enumerate(steps):
        groups = {s["group"] for s in step}
        assert len(groups) == 4 and all(n - s["versions"][0] <= 1 for s in step)
        assert all(len({s["reward"] for s in step if s["group"] == g}) > 1 for g in groups)


def test_without_the_decoupled_loss_the_old_policy_is_the_one_that_sampled(tmp_path):
    settings = ["rollout={prompts_per_step: 2, max_staleness: 1}", "run.steps=2", "data.val=[]"]
    megarl("train", "tiny", f"run.dir={tmp_path}", *settings, "algorithm.old_logprobs=engine")
    fresh, stale = read_jsonl(tmp_path / "metrics.jsonl")
    assert stale["staleness/token_ratio"] == 1 and "rollout_corr/rollout_is_mean" not in stale
    assert abs(fresh["actor/ppo_kl"]) < 1e-5 < 1e-3 < abs(stale["actor/ppo_kl"])
