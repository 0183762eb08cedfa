"""A warm start, and GRPO from its run directory."""

import pytest

from tests.support.sft_example import run_example


def test_a_warm_start_lowers_the_held_out_loss_and_then_trains_by_grpo(
    smollm2, tmp_path, monkeypatch
):
    pytest.importorskip("vllm")
    monkeypatch.chdir(tmp_path)
    eager = "rollout.vllm.enforce_eager=true"
    # The engine sleeps through training, and wakes for each validation by reward.
    by_reward = ["data.val=[held_out.jsonl, prompts.jsonl]", "memory.engine_sleep=true", eager]
    sft, grpo = run_example([f"model.path={smollm2}", "memory.offload=all", *by_reward], [eager])
    assert sft[-1]["val/loss"] < sft[0]["val/loss"] / 2
    lengths = [step["val-aux/add/response_length/mean@1"] for step in sft if "val/loss" in step]
    assert len(lengths) == 3
    assert lengths[-1] < 6 < lengths[0]

    # Without the warm start it answers in sentences, which GRPO's limit of 8 tokens would cut.
    assert all(step["response_length/clip_ratio"] < 0.25 for step in grpo)
    assert any(0 < step["critic/score/mean"] < 1 and step["actor/grad_norm"] for step in grpo)
    # A step has some 130 tokens, mostly uncertain digits, so rounding alone gives up to 0.05.
    assert all(step["training/rollout_logprob_gap"] < 0.1 for step in grpo)
