"""An update with adapters against peft on float64 transformers, in each kind of layout."""

import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.lora import Lora
from megarl.models.folder import weight_files
from megarl.models.merged import MergedFiles
from megarl.models.peft_folder import read_start
from megarl.models.spec import read_spec
from tests.support.families import FAMILIES, MIXTURES, has_delta_nets, write_family
from tests.support.lora import (
    ALL_LINEAR,
    adapted_update,
    peft_model,
    peft_update,
    rewritten,
    write_adapters,
)
from tests.support.models import make_samples, named_as_in_files, write_model
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update, stack

SAMPLES = make_samples([(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])])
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
ROUTER = {"target_parameters": ["router.weight"], "alpha_pattern": {"router.weight": 9}}
# The norm of a head with only four values magnifies float32's rounding, and transformers computes
# a delta net in float32 whatever the model's type: it would itself be 3.5e-5 from the truth.
WIDER_HEADS = {"linear_value_head_dim": 16}
OTHERS = [name for name in FAMILIES | MIXTURES if name not in ("granite", "qwen2_moe", "mixtral")]


def make_case(folder, family, **options):
    base = write_family(folder / "base", family, **WIDER_HEADS if has_delta_nets(family) else {})
    return {"base": base, "adapters": write_adapters(base, folder / "adapters", **options)}


def assert_like_peft(result, base, adapters):
    update, merged = result
    assert_same_update(update, peft_update(base, adapters, SAMPLES))
    model = peft_model(base, rewritten(base, adapters)).merge_and_unload()
    for name, weight in named_as_in_files(model, model.named_parameters()).items():
        assert torch.allclose(merged[name].double(), weight, atol=1e-6), name


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granite", {}),
        ("qwen2_moe", ALL_LINEAR),
        pytest.param("mixtral", ALL_LINEAR, marks=pytest.mark.slow),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in OTHERS),
    ],
)
def test_one_rank(world, family, options, tmp_path):
    case = make_case(tmp_path, family, **options)
    assert_like_peft(adapted_update(world, **case, samples=SAMPLES), **case)


def test_only_adapters_have_gradients_and_optimizer_state(world, tmp_path):
    folder = write_model(tmp_path)
    with stack(world, folder) as s:
        from megarl.training.actor import Actor
        from megarl.training.adapted_network import AdaptedNetwork, Base

        base = Base(s.spec, weight_files(folder, s.spec), s.backend, s.groups, 1.0)
        network = AdaptedNetwork(base, s.spec, read_start(Lora(rank=2), s.spec), seed=0)
        actor = Actor(network, Algorithm(), Optimizer())
        (update,) = s.pack(SAMPLES)
        actor.update(update, lr=0.1)
    frozen = [weight for _, weight in base.network.parameters]
    assert not [w for w in frozen if w.grad is not None or hasattr(w, "main_grad")]
    stepped = [p for group in actor._optimizer.param_groups for p in group["params"]]
    assert sum(map(torch.numel, stepped)) == sum(p.numel() for _, p in network.parameters)


def test_in_bfloat16_the_trainer_merges_as_exports_and_replicas_do(world, tmp_path):
    case = make_case(tmp_path, "qwen2_moe", **ALL_LINEAR, lora_alpha=0.01)
    _, trainers = adapted_update(world, **case, samples=SAMPLES[1:2], dtype="bfloat16")
    spec = read_spec(case["base"], 1)
    base = weight_files(case["base"], spec)
    adapters, readers, _ = read_start(Lora(path=str(case["adapters"])), spec)
    files = MergedFiles(spec, base, adapters, lambda name: readers[name](), torch.bfloat16)
    changed = 0
    differing = 0
    for name, weight in trainers.items():
        changed += (weight != base[name].open()[:].bfloat16()).sum()
        differing += (weight != files.whole(name)).sum()
    assert differing < changed / 1000  # B @ A may be summed in another order


@pytest.mark.slow
def test_four_ranks(tmp_path):
    dense = make_case(tmp_path / "dense", "granite")
    base = write_model(tmp_path / "deep", num_hidden_layers=4)
    deep = {"base": base, "adapters": write_adapters(base, tmp_path / "adapters")}
    some = make_case(tmp_path / "some", "llama", **SOME)
    experts = make_case(tmp_path / "experts", "qwen2_moe", **ALL_LINEAR)
    latent = make_case(tmp_path / "latent", "deepseek_v3")
    only_experts = make_case(tmp_path / "only", "granitemoe", target_modules=[])
    router = make_case(tmp_path / "router", "granitemoe", **ROUTER)
    runs = {name: (dense, axes) for name, axes in LAYOUTS.items()} | {
        "interleaved": (deep, {"pp": 2, "vpp": 2}),
        "TP4": (some, {"tp": 4}),  # which cuts the fused matrix across its heads
        "whole matrices": (latent, {"tp": 2, "sequence_parallel": True}),
        "EP2": (experts, {"tp": 2, "ep": 2, "sequence_parallel": True}),
        "a router that sees all tokens": (router, {"tp": 2, "sequence_parallel": False}),
        "EP2xETP2": (only_experts, {"ep": 2, "etp": 2}),
    }
    cases = {
        name: (adapted_update, case | axes | {"samples": SAMPLES})
        for name, (case, axes) in runs.items()
    }
    for name, ranks in on_ranks(4, cases, tmp_path).items():
        assert_like_peft(ranks[0], **runs[name][0])
