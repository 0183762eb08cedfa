"""The families that see images, against float64 transformers."""

import pickle
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.cluster.layout import Layout
from megarl.config.algorithm import Algorithm
from megarl.data.prompts import Prompt
from megarl.data.sampler import Draw
from megarl.engines.embedded import EmbeddedEngine
from megarl.engines.engine import Sampling
from megarl.errors import InputError
from megarl.memory.parameters import parameters
from megarl.models.families import family_named
from megarl.models.spec import read_spec
from megarl.models.splits import check_layout
from tests.support.engines import generate
from tests.support.images import IMAGE_TOKEN, SEEING, seeing_samples, write_seeing
from tests.support.models import plain_distributions, plain_model, plain_scores
from tests.support.processes import on_ranks
from tests.support.training import (
    TEMPERATURE,
    largest_logprob_error,
    megarl_update,
    plain_update,
    stack,
)

ALGORITHM = {"entropy_coef": 0.05}
LAYOUTS = {  # of four ranks
    "TP2xCP2": {"tp": 2, "cp": 2, "sequence_parallel": True, "recompute": "full"},
    "TP2xPP2": {"tp": 2, "pp": 2, "recompute": "selective"},
}
TWIN = 0
QUICK = ("qwen3_vl",)
FAMILIES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SEEING
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: write_seeing(tmp_path_factory.mktemp(name), name))


def through_megatron(world, folder, recompute, **axes):
    samples = seeing_samples(folder)
    error = largest_logprob_error(world, folder, samples, **axes)
    return error, megarl_update(world, folder, folder, samples, ALGORITHM, 90, recompute, **axes)


@cache
def expected_update(folder):
    return plain_update(folder, folder, seeing_samples(folder), ALGORITHM, torch.float64)


def assert_same_update(folder, update):
    """A key's bias has no gradient but for rounding, so errors count against the whole norm too."""
    metrics, gradients = update
    expected, in_files = expected_update(folder)
    assert {tag: metrics[tag] for tag in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    family = family_named(read_spec(folder, 1).family)
    gradients = {family.file_names(name)[0]: each for name, each in gradients.items()}
    for name in [name for name in in_files if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, stack = name.rpartition(".")
        kinds = ("gate", "up") if stack == "gate_up_proj" else ("down",)
        matrices = [
            gradients.pop(f"{experts}.{n}.{k}_proj.weight") for n in range(4) for k in kinds
        ]
        stacked = torch.cat(matrices).unflatten(0, (4, -1))
        gradients[name] = stacked if stacked.shape == in_files[name].shape else stacked.mT
    assert gradients.keys() == in_files.keys()
    for name, exact in in_files.items():
        limit = 1e-4 * exact.norm() + 1e-7 * expected["norm"]
        assert (gradients[name] - exact).norm() <= limit, name


@pytest.mark.parametrize("name", FAMILIES)
def test_one_rank(world, folders, name):
    error, update = through_megatron(world, folders(name), "none")
    assert error < 1e-4
    assert_same_update(folders(name), update)
    matrices = [p for p in plain_model(folders(name)).parameters() if p.ndim > 1]
    assert parameters(read_spec(folders(name), 1)) == sum(p.numel() for p in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("names", [QUICK, ("qwen3_5", "idefics3", "qwen2_5_vl")])
def test_four_ranks(world, folders, tmp_path, names):
    cases = {
        (name, layout): (through_megatron, {"folder": folders(name), **axes})
        for name in names
        for layout, axes in LAYOUTS.items()
    }
    for (name, layout), ranks in on_ranks(4, cases, tmp_path).items():
        errors, updates = zip(*ranks, strict=True)
        assert max(errors) < 1e-4, (name, layout)
        assert_same_update(folders(name), updates[0])


def engine_samples(world, folder):
    """Responses to the prompts of `seeing_samples`, which all run in one batch."""
    spec = read_spec(folder, 1)
    engine = EmbeddedEngine(spec, torch.float32, world.device)
    with stack(world, folder) as s:
        engine.load_weights([s.whole(s.load().parameters)])
    firsts = [sample for sample in seeing_samples(folder) if not sample.key.member]
    prompts = [Prompt(None, sample.prompt_ids, sample.images) for sample in firsts]
    draws = [Draw(prompt, group, 0) for group, prompt in enumerate(prompts)]
    return generate(engine, world, draws, 2, Sampling(5, (), TEMPERATURE))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_embedded_engine(world, folders, name):
    model = plain_model(folders(name), torch.float64)
    samples = engine_samples(world, folders(name))
    assert np.array_equal(samples[0].prompt_ids, samples[2].prompt_ids)
    readable = [sample for sample in samples if IMAGE_TOKEN not in sample.response_ids]
    assert len(readable) > 5
    for sample in readable:
        logprobs, _ = plain_scores(model, sample, TEMPERATURE)
        assert sample.logprobs == pytest.approx(logprobs.detach().numpy(), abs=1e-4)


def test_a_sampled_image_token_is_not_an_image(world, folders, tmp_path):
    """transformers can't read such a response, so it gets a twin of the token in its place."""
    folder = shutil.copytree(folders("qwen2_5_vl"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 40  # every stream then points this way, and the head rewards that
    embedding[TWIN] = embedding[IMAGE_TOKEN]
    weights["lm_head.weight"][IMAGE_TOKEN, 0] = 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    samples = engine_samples(world, folder)
    assert all(IMAGE_TOKEN in sample.response_ids[:-1] for sample in samples)
    model = plain_model(folder, torch.float64)
    for sample in samples:
        twins = np.where(sample.response_ids == IMAGE_TOKEN, TWIN, sample.response_ids)
        everything = plain_distributions(model, replace(sample, response_ids=twins), TEMPERATURE)
        exact = everything[range(len(twins)), sample.response_ids].tolist()
        assert sample.logprobs == pytest.approx(exact, abs=1e-4)
    with stack(world, folder) as s:
        (update,) = s.pack(samples)
        s.load().score(update.packs, "ours")
    for pack in update.packs:
        assert pack.columns["ours"] == pytest.approx(pack.columns["engine"], abs=1e-4)


def test_a_tile_s_positions_are_exact_in_bfloat16(world, folders):
    """SmolVLM-2.2B has 27 patches on a side."""
    from megarl.models.builders.tower import TowerModule

    spec = read_spec(folders("idefics3"), 1)
    vision = spec.tower.vision | {"image_size": 27 * 4}
    tower = replace(spec.tower, vision=vision, outer=spec.tower.outer | {"scale_factor": 3})
    module = TowerModule(replace(spec, tower=tower), torch.bfloat16, world.device)
    seen = []
    table = module.vision_model.embeddings.position_embedding
    table.register_forward_pre_hook(lambda _, args: seen.extend(args[0].flatten().tolist()))
    module(torch.zeros(1, 3, 108, 108))
    assert seen == list(range(27 * 27))


def test_only_the_first_stage_gets_an_image_s_file(world, folders):
    folder = folders("qwen3_vl")
    groups = SimpleNamespace(layout=Layout(ranks=2, pp=2), dp_ranks=[0, 0], pp_ranks=[0, 1])
    with stack(world, folder) as s:
        from megarl.training.packer import Packer

        parcels = Packer(s.spec, groups, Algorithm(), 99)._parcels([seeing_samples(folder)])
    assert [b"PNG" in pickle.dumps(parcel) for parcel in parcels] == [True, False]


def test_the_first_chunk_must_have_the_layers_that_the_tower_feeds(folders):
    with pytest.raises(InputError, match="feeds its first 2 layers"):
        check_layout(Layout(ranks=4, pp=4), read_spec(folders("qwen3_vl"), 1))
