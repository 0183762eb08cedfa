"""Every family against float64 transformers: in the trainer, the engine and the plan."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.engines.embedded import EmbeddedEngine
from megarl.memory.parameters import parameters
from megarl.models.families import model_types
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec
from tests.support.engines import PLAIN, draws, generate, load
from tests.support.families import FAMILIES, MIXTURES, RELEASED, write_family
from tests.support.images import SEEING
from tests.support.models import make_samples, named_as_in_files, plain_model, plain_scores
from tests.support.processes import on_ranks
from tests.support.training import (
    TEMPERATURE,
    assert_same_update,
    nudged,
    plain_update,
    stack,
)

# Shared prompts and responses, both shorter and longer than a window.
SAMPLES = make_samples([(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])])
ALGORITHM = {"entropy_coef": 0.05, "kl": {"coef": 0.3, "estimator": "exact"}}
LAYOUTS = {  # of four ranks
    "TP2xCP2": {"tp": 2, "cp": 2, "sequence_parallel": True},
    "PP2": {"pp": 2},
    "TP4": {"tp": 4},  # which copies the two KV heads
    "TP2xPP2": {"tp": 2, "pp": 2},
}
# Four ranks cost much, so a family whose blocks another has too is left to the slow tests.
ALIKE = ("mistral", "qwen2-mixed", "gemma3", "olmo2", "smollm3", "seed_oss")
CASES = [(name, "TP2xCP2") for name in FAMILIES if name not in ALIKE]
CASES += [(name, "PP2") for name in ("granite", "qwen3_5_text", "gemma3_text")]
SLOW_CASES = [(name, "TP4") for name in ("llama", "qwen3-mixed", "qwen3_5_text", "phi3")]
SLOW_CASES += [(name, "TP2xPP2") for name in (*ALIKE, "qwen3_5_text", "olmo3", "phi3")]
SLOW_CASES += [(name, "TP2xCP2") for name in ALIKE]


class Model(NamedTuple):
    folder: Path
    older: Path  # the same model with noise on it, as the reference and the old policy
    samples: list  # with float64 transformers' log-probs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(name):
        folder = write_family(tmp_path_factory.mktemp("model"), name)
        plain = plain_model(folder, torch.float64)
        with torch.no_grad():
            exact = [plain_scores(plain, sample, TEMPERATURE)[0].float() for sample in SAMPLES]
        samples = [replace(s, logprobs=x.numpy()) for s, x in zip(SAMPLES, exact, strict=True)]
        return Model(folder, nudged(folder, tmp_path_factory.mktemp("older"), 0.05), samples)

    return model


@pytest.fixture(scope="module")
def expected(models):
    @cache
    def update(name):
        folder, older, _ = models(name)
        return plain_update(folder, older, SAMPLES, ALGORITHM, torch.float64)

    return update


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def folder(models, name):
    return models(name).folder


def through_megatron(world, model, recompute, **axes):
    """This rank's largest error in a log-prob, and the update."""
    with stack(world, model.folder, **axes) as s:
        from megarl.training.actor import Actor

        algorithm = Algorithm(**ALGORITHM)
        actor = Actor(s.load(recompute=recompute), algorithm, Optimizer())
        actor.reference = s.load(model.older)
        (update,) = s.pack(model.samples, algorithm, 60)
        actor.network.score(update.packs, "ours")
        actor.reference.score(update.packs, "old")
        metrics = actor.compute_gradients(update) | {"norm": actor.gradient_norm()}
        gradients = s.whole(actor.gradient_shards())
        scored = update.packs if s.groups.reports else []
    errors = [abs(pack.columns["ours"] - pack.columns["engine"]) for pack in scored]
    return np.concatenate([[0], *errors]).max(), (metrics, gradients if world.rank == 0 else None)


def check(ranks, expected):
    errors, updates = zip(*ranks, strict=True)
    assert all(error < 1e-4 for error in errors)
    assert_same_update(updates[0], expected)


def on_four_ranks(cases, recompute, models, folder):
    """All cases in one launch."""
    calls = {}
    for name, layout in cases:
        arguments = {"model": models(name), "recompute": recompute, **LAYOUTS[layout]}
        calls[name, layout] = through_megatron, arguments
    return on_ranks(4, calls, folder)


@pytest.fixture(scope="module")
def results(world, models, tmp_path_factory):
    return on_four_ranks(CASES, "selective", models, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def slow_results(world, models, tmp_path_factory):
    return on_four_ranks(SLOW_CASES, "full", models, tmp_path_factory.mktemp("ranks"))


def test_every_family_has_a_config_here():
    configs = [*FAMILIES.values(), *MIXTURES.values()]
    tested = {fields["model_type"] for fields in configs}
    assert tested.union(RELEASED, SEEING) == set(model_types())


def test_one_rank(world, models, expected, name):
    check([through_megatron(world, models(name), "none")], expected(name))


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_four_ranks(results, expected, name, layout):
    check(results[name, layout], expected(name))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), SLOW_CASES)
def test_more_layouts(slow_results, expected, name, layout):
    check(slow_results[name, layout], expected(name))


@pytest.mark.parametrize("name", ["gemma3", "olmo2", "olmo3", "phi3"])
def test_vllm_is_given_the_same_model(folder):
    """As far as transformers, which reads vLLM's config for it, can tell."""
    config = read_spec(folder, 1).vllm_config()
    config["sliding_window"] = config["sliding_window"] or 256  # transformers' OLMo 3 needs one
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
    plain = plain_model(folder)
    model.load_state_dict(named_as_in_files(plain, plain.named_parameters()), strict=False)
    ids = torch.arange(20)[None]
    assert torch.allclose(model(ids).logits, plain(ids).logits, atol=1e-5)


def test_a_long_run_takes_longropes_long_factors(world, tmp_path):
    """transformers takes them for these sequences, and the engine's begin below the bound."""
    folder = write_family(tmp_path, "phi3", original_max_position_embeddings=24)
    spec = read_spec(folder, 25)
    assert spec.rope != read_spec(folder, 24).rope
    engine = EmbeddedEngine(spec, torch.float32, world.device)
    load(engine, plain_model(folder), world.device, torch.float32)
    samples = generate(engine, world, draws(9, 1), 2, PLAIN)
    model = plain_model(folder, torch.float64)
    for sample in samples:
        logprobs, _ = plain_scores(model, sample, PLAIN.temperature)
        assert sample.logprobs == pytest.approx(logprobs.detach().numpy(), abs=1e-4)
    with stack(world, folder, temperature=PLAIN.temperature) as s:
        (update,) = s.pack(samples)
        s.network(spec, weight_files(folder, spec), "none").score(update.packs, "ours")
    (pack,) = update.packs
    assert pack.columns["ours"] == pytest.approx(pack.columns["engine"], abs=1e-4)


def test_the_embedded_engine(world, folder):
    engine = EmbeddedEngine(read_spec(folder, 1), torch.float32, world.device)
    load(engine, plain_model(folder), world.device, torch.float32)
    model = plain_model(folder, torch.float64)
    samples = generate(engine, world, draws(19, 2), 2, PLAIN)
    assert [len(sample.response_ids) for sample in samples] == [32] * 4
    for sample in samples:
        logprobs, _ = plain_scores(model, sample, PLAIN.temperature)
        assert sample.logprobs == pytest.approx(logprobs.detach().numpy(), abs=1e-4)


def test_the_plan_counts_the_matrices(folder):
    model = plain_model(folder)
    matrices = [
        p for p in named_as_in_files(model, model.named_parameters()).values() if p.ndim > 1
    ]
    assert parameters(read_spec(folder, 1)) == sum(p.numel() for p in matrices)


def test_gemmas_embedding_scale_is_rounded_as_in_transformers(world, models):
    folder = models("gemma3_text").folder
    ids = torch.arange(50)[None]
    with stack(world, folder, dtype="bfloat16") as s:
        ours = s.load().chunks[0].embedding(ids, None).transpose(0, 1)
    assert ours.equal(plain_model(folder, torch.bfloat16).get_input_embeddings()(ids))
