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
