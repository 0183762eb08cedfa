"""Models that see images, through vLLM."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from megarl.builtin.shapes import picture
from megarl.models.qwen_tower import speed_up
from tests.support.images import write_seeing
from tests.support.processes import megarl, read_jsonl

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_towers_faster_kernels_match_float64(family, tmp_path):
    folder = write_seeing(tmp_path, family)
    ours, plain = (transformers.AutoModel.from_pretrained(folder).visual.cuda() for _ in range(2))
    speed_up(ours.bfloat16())
    grids = torch.tensor([[1, 6, 10], [1, 2, 2], [1, 8, 4]]).cuda()
    pixels = torch.randn(96, 96).cuda()
    grad = torch.randn(24, 48).cuda()
    results = []
    for tower in (ours, plain.double()):
        output = tower(pixels.to(tower.dtype), grid_thw=grids).pooler_output
        output.backward(grad.to(output.dtype))
        results.append([output, tower.patch_embed.proj.weight.grad])
    assert "flash" in ours.config._attn_implementation
    for result, right in zip(*results, strict=True):
        assert (result - right).norm() < 0.04 * right.norm()


@pytest.mark.parametrize("model", [SMOLVLM, "Qwen2.5-VL-7B", "Qwen3-VL-2B"])
def test_the_engine_follows_a_trained_tower_across_sleeps(model, tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    if model != SMOLVLM:  # random weights, in a tower of the released width
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
        import_module("family_workload").write(tmp_path, model, tiny=True)
        model = tmp_path / "model"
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
        *("memory.kv_cache_gib=0.5", "memory.tokens_per_microbatch=4096"),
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
