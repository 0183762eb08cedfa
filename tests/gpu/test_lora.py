"""Adapters in bf16 against peft, and through vLLM."""

import pytest
import torch

from megarl.kernels.merge import add_change, add_low_rank
from tests.support.families import write_family
from tests.support.lora import adapted_update, peft_update, write_adapters
from tests.support.models import make_samples, plain_model
from tests.support.processes import megarl, on_ranks, read_jsonl
from tests.support.training import assert_same_update

SAMPLES = make_samples([(5, [1, 170, 80]), (1, [30, 2]), (70, [33, 3, 90, 121])])
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
# Every token takes all experts, so that rounding changes no route.
MODELS = {"llama": WIDE, "mixtral": WIDE | {"num_experts_per_tok": 4}}


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_bf16_update(tmp_path, backend):
    inputs = {}
    for family, fields in MODELS.items():
        base = tmp_path / f"{family}-bf16"
        plain_model(write_family(tmp_path / family, family, **fields)).bfloat16().save_pretrained(
            base
        )
        # So small that no ratio is near a clip, which rounding could switch on or off.
        adapters = write_adapters(base, tmp_path / f"{family}-adapters", lora_alpha=0.15)
        inputs[family] = {"base": base, "adapters": adapters, "samples": SAMPLES}
    options = {"dtype": "bfloat16", "backend": backend, "recompute": "selective"}
    cases = {family: (adapted_update, each | options) for family, each in inputs.items()}
    for family, ((update, _),) in on_ranks(1, cases, tmp_path).items():
        assert_same_update(update, peft_update(**inputs[family]), 0.08)


def test_the_merge_kernel_rounds_as_the_cpu_does():
    base, change = torch.randn(2, 3, 500, 77).bfloat16()
    expected = add_change(base, change, 2.0**-10)
    assert add_change(base.cuda(), change.cuda(), 2.0**-10).cpu().equal(expected)
    assert add_change(base.cuda(), change.cuda() * torch.nan, 1.0).isnan().all()
    b, a = (torch.randint(-9, 10, shape).bfloat16() for shape in ((3, 500, 96), (3, 96, 77)))
    expected = add_change(base, (b.float() @ a.float()).bfloat16(), 2.0**-14)
    assert add_low_rank(base.cuda(), b.cuda(), a.cuda(), 2.0**-14).cpu().equal(expected)


def test_a_sleeping_engine_wakes_with_the_base_and_the_adapters(smollm2, tmp_path):
    pytest.importorskip("vllm")
    start = write_adapters(smollm2, tmp_path / "start")
    settings = [f"model.path={smollm2}", f"model.lora.path={start}", "algorithm.kl.coef=0.01"]
    settings += ["memory.engine_sleep=true", "rollout.vllm.enforce_eager=true"]
    megarl("verify", "quickstart", *settings)
    run = [f"run.dir={tmp_path / 'run'}", "run.steps=3", "memory.offload=all", "data.val=[]"]
    megarl("train", "quickstart", *settings, *run)
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")[-3:]
    assert all(step["training/rollout_logprob_gap"] < 0.05 for step in steps)
    assert steps[0]["actor/kl_loss"] == 0
