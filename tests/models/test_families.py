"""Every family against float64 transformers: in the trainer, the engine and the plan."""

import pytest
import torch

from megarl.cluster.layout import Layout
from megarl.engines.embedded import EmbeddedEngine
from megarl.memory.parameters import parameters
from megarl.models.families import model_types
from megarl.models.spec import read_spec
from megarl.models.splits import layout_works
from tests.support.engines import PLAIN, draws, generate, load
from tests.support.families import FAMILIES, MIXTURES, RELEASED, write_family
from tests.support.models import make_samples, plain_model, plain_scores
from tests.support.processes import on_ranks
from tests.support.training import (
    assert_same_update,
    largest_logprob_error,
    megarl_update,
    nudged,
    plain_update,
)

# Shared prompts and responses, both shorter and longer than a window.
SAMPLES = make_samples([(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])])
ALGORITHM = {"entropy_coef": 0.05, "kl": {"coef": 0.3, "estimator": "exact"}}
LAYOUTS = {  # of four ranks
    "TP2xCP2": {"tp": 2, "cp": 2, "sequence_parallel": True},
    "PP2": {"pp": 2},
}
SLOW_LAYOUTS = {  # without sequence parallelism
    "TP4": {"tp": 4},  # which copies the two KV heads
    "TP2xPP2": {"tp": 2, "pp": 2},
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def older(folder, tmp_path_factory):
    """The same model with noise on it, as the reference and the old policy."""
    return nudged(folder, tmp_path_factory.mktemp("older"), 0.05)


@pytest.fixture(scope="module")
def expected(folder, older):
    return plain_update(folder, older, SAMPLES, ALGORITHM, torch.float64)


def through_megatron(world, folder, older, recompute, **axes):
    error = largest_logprob_error(world, folder, SAMPLES, **axes)
    return error, megarl_update(world, folder, older, SAMPLES, ALGORITHM, 60, recompute, **axes)


def test_every_family_has_a_config_here():
    configs = [*FAMILIES.values(), *MIXTURES.values()]
    assert {fields["model_type"] for fields in configs} | set(RELEASED) == set(model_types())


def test_one_rank(world, folder, older, expected):
    error, update = through_megatron(world, folder, older, "none")
    assert error < 1e-4
    assert_same_update(update, expected)


@pytest.mark.parametrize(
    ("layouts", "recompute"),
    [(LAYOUTS, "selective"), pytest.param(SLOW_LAYOUTS, "full", marks=pytest.mark.slow)],
)
def test_four_ranks(world, folder, older, expected, layouts, recompute, tmp_path):
    arguments = {"folder": folder, "older": older, "recompute": recompute}
    cases = {name: (through_megatron, arguments | axes) for name, axes in layouts.items()}
    if "TP4" in cases and not layout_works(Layout(ranks=4, tp=4), read_spec(folder, 1)):
        del cases["TP4"]  # a norm over all KV heads keeps them from being copied
    for name, ranks in on_ranks(4, cases, tmp_path).items():
        errors, updates = zip(*ranks, strict=True)
        assert max(errors) < 1e-4, name
        assert_same_update(updates[0], expected)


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
    matrices = [p for p in plain_model(folder).parameters() if p.ndim > 1]
    assert parameters(read_spec(folder, 1)) == sum(p.numel() for p in matrices)
