"""A warm start, and GRPO from its run directory."""

import pytest

from tests.support.sft_example import assert_warm_start, run_example


def test_a_warm_start_lowers_the_held_out_loss_and_then_trains_by_grpo(
    smollm2, tmp_path, monkeypatch
):
    pytest.importorskip("vllm")
    monkeypatch.chdir(tmp_path)
    eager = "rollout.vllm.enforce_eager=true"
    # The engine sleeps through training, and wakes for each validation by reward.
    by_reward = ["data.val=[held_out.jsonl, prompts.jsonl]", "memory.engine_sleep=true", eager]
    sft, grpo = run_example([f"model.path={smollm2}", "memory.offload=all", *by_reward], [eager])
    assert_warm_start(sft, grpo)
    lengths = [step["val-aux/add/response_length/mean@1"] for step in sft if "val/loss" in step]
    assert len(lengths) == 3
    assert lengths[-1] < 6 < lengths[0]
