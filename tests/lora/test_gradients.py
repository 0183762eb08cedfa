"""An update with adapters against peft on float64 transformers, in each kind of layout."""

import pytest
import torch

from megarl.models.spec import read_spec
from tests.support.families import write_family
from tests.support.lora import adapted_update, peft_model, peft_update, rewritten, write_adapters
from tests.support.models import make_samples, named_as_in_files
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update

SAMPLES = make_samples([(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])])
QUICK = ("granite", "qwen2_moe")
LAYOUTS = {  # of four ranks
    "TP2xCP2": {"tp": 2, "cp": 2, "sequence_parallel": True, "recompute": "selective"},
    "PP2": {"pp": 2, "recompute": "full"},
}
SOME = {  # adapters on parts of fused matrices, in one layer
    "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"],
    "layers_to_transform": [2],
    "rank_pattern": {"o_proj": 2},
    "alpha_pattern": {"up_proj": 1},
    "use_rslora": True,
}


def make_case(folder, family, **options):
    base = write_family(folder / "base", family)
    return {"base": base, "adapters": write_adapters(base, folder / "adapters", **options)}


def assert_like_peft(result, base, adapters):
    update, merged = result
    # transformers computes the delta rule in float32, whatever the model's type.
    tolerance = 5e-4 if read_spec(base, 1).delta_layers else 1e-4
    assert_same_update(update, peft_update(base, adapters, SAMPLES), tolerance)
    model = peft_model(base, rewritten(base, adapters)).merge_and_unload()
    for name, weight in named_as_in_files(model, model.named_parameters()).items():
        assert torch.allclose(merged[name].double(), weight, atol=1e-6), name


@pytest.mark.parametrize(
    "family",
    [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_next", "gpt_oss"))],
)
def test_one_rank(world, family, tmp_path):
    case = make_case(tmp_path, family)
    assert_like_peft(adapted_update(world, **case, samples=SAMPLES), **case)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    dense = make_case(tmp_path / "dense", "granite")
    some = make_case(tmp_path / "some", "llama", **SOME)
    experts = make_case(tmp_path / "experts", "qwen2_moe")
    latent = make_case(tmp_path / "latent", "deepseek_v3")
    only_experts = make_case(tmp_path / "only", "granitemoe", target_modules=[])
    runs = {name: (dense, axes) for name, axes in LAYOUTS.items()} | {
        "TP4": (some, {"tp": 4}),  # which cuts the fused matrix across its heads
        "whole matrices": (latent, {"tp": 2, "sequence_parallel": True}),
        "EP2": (experts, {"tp": 2, "ep": 2, "sequence_parallel": True}),
        "EP2xETP2": (only_experts, {"ep": 2, "etp": 2}),
    }
    cases = {
        name: (adapted_update, case | axes | {"samples": SAMPLES})
        for name, (case, axes) in runs.items()
    }
    for name, ranks in on_ranks(4, cases, tmp_path).items():
        assert_like_peft(ranks[0], **runs[name][0])
