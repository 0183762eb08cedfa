"""examples/sft, run as its comments say."""

import runpy
from pathlib import Path

from tests.support.processes import ROOT, megarl, read_jsonl

EXAMPLE = ROOT / "examples/sft"


def run_example(sft_settings, grpo_settings):
    """In the working directory. Returns the metrics of both runs."""
    runpy.run_path(str(EXAMPLE / "make_data.py"))
    for name, settings in (("sft", sft_settings), ("grpo", grpo_settings)):
        done = megarl("train", EXAMPLE / f"{name}.yaml", *settings)
        print(done.stdout, done.stderr)
    return [read_jsonl(Path("runs", name, "metrics.jsonl")) for name in ("sft", "grpo")]


def assert_warm_start(sft, grpo):
    """SmolLM2 answers in sentences, which the limit of 8 tokens cuts, until it has learned."""
    assert sft[-1]["val/loss"] < sft[0]["val/loss"] / 3
    assert all(step["response_length/clip_ratio"] < 0.2 for step in grpo)
    assert any(0 < step["critic/score/mean"] < 1 and step["actor/grad_norm"] for step in grpo)
    assert all(step["training/rollout_logprob_gap"] < 0.05 for step in grpo)
