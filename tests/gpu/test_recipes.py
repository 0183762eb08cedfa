"""Whole runs through vLLM."""

import json

import pytest

from tests.support.processes import megarl, read_jsonl

TASKS = {"a + b": "sum", "a * b": "product", "a - b": "difference", "max(a, b)": "larger"}


def test_ppo_with_the_code_reward_crosses_a_length_stage_with_everything_offloaded(
    smollm2, tmp_path
):
    pytest.importorskip("vllm")
    with (tmp_path / "code.jsonl").open("w") as file:
        for formula, word in TASKS.items():
            inputs = [[2, 3], [7, 5]]
            outputs = [eval(formula, {"a": a, "b": b}) for a, b in inputs]
            tests = {"fn_name": "f", "inputs": inputs, "outputs": outputs}
            prompt = f"Write a Python function named f that returns the {word} of a and b."
            print(json.dumps({"prompt": prompt, "answer": tests, "data_source": "taco"}), file=file)
    later = "tokens: 160, from_step: 4, reset_reference: true, reset_optimizer: true"
    done = megarl(
        *("train", "quickstart", f"model.path={smollm2}", f"run.dir={tmp_path}", "run.steps=6"),
        *(f"data.{split}={tmp_path}/code.jsonl" for split in ("train", "val")),
        *("data.max_prompt_tokens=64", "algorithm.name=ppo", "algorithm.kl.coef=0.01"),
        *("algorithm.prompts_per_update=4", "optimizer.lr=3e-6", "run.eval_every=3"),
        f"rollout.max_response_tokens=[{{tokens: 80}}, {{{later}}}]",
        *("memory.offload=all", "memory.engine_sleep=true"),
        *("rollout.vllm.enforce_eager=true", "eval.max_response_tokens=80"),
    )
    print(done.stdout, done.stderr)
    steps = read_jsonl(tmp_path / "metrics.jsonl")[1:]
    assert [step["response_length/max"] > 80 for step in steps] == [False] * 3 + [True] * 3
    assert all(0 < step["critic/score/mean"] < 1 for step in steps)
    assert not any(step["reward/failed/error"] for step in steps)
    assert all(step["training/rollout_logprob_gap"] < 0.03 for step in steps)
    assert steps[-1]["critic/values/mean"] > steps[0]["critic/values/mean"] == 0
    # Neither a validation nor a new stage leaves anything behind for the engine to wake into.
    held = [step["memory/reshard_gib"] - step["memory/overhead_gib"] for step in steps[1:]]
    assert max(held) - min(held) < 0.005
