"""Models that see images, through vLLM. These tests have never run on a GPU."""

import json

import pytest

from megarl.builtin.shapes import picture
from tests.support.processes import megarl, read_jsonl

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(
    "model", [SMOLVLM, "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen3-VL-2B-Instruct"]
)
def test_the_engine_follows_a_trained_tower_across_sleeps(model, tmp_path):
    pytest.importorskip("vllm")
    rows = [{"prompt": "What is here?", "images": [picture(n, "").url]} for n in range(1, 7)]
    rows.append({"prompt": "Name a shape."})
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.py").write_text("def compute_score(solution_str): return len(solution_str)")
    (tmp_path / "recipe.yaml").write_text(f"model: {{path: {model}, train_tower: true}}")
    megarl(
        *("train", tmp_path / "recipe.yaml", f"data.train={tmp_path}/rows.jsonl"),
        *(f"reward.function={tmp_path}/reward.py", f"run.dir={tmp_path}/run", "run.steps=3"),
        *("data.max_prompt_tokens=1400", "rollout.max_response_tokens=32"),
        *("rollout.prompts_per_step=7", "optimizer.lr=1e-5", "memory.engine_sleep=true"),
    )
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert max(step["training/rollout_logprob_gap"] for step in steps) < 0.05


def test_smolvlm_learns_to_count_from_the_pictures(tmp_path):
    pytest.importorskip("vllm")
    megarl("train", "shapes", f"run.dir={tmp_path}")
    first, *_, last = read_jsonl(tmp_path / "metrics.jsonl")
    held_out = "val-core/shapes/reward/mean@1"
    assert last[held_out] - first[held_out] >= 0.2
    assert last["val-core/shapes_shuffled/reward/mean@1"] < 0.25
