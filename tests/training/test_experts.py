"""Updates of models with experts against float64 transformers, in every kind of layout."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.data.sample import ROUTES
from tests.support.experts import plain_routing, with_random_routes
from tests.support.families import MIXTURES, write_family
from tests.support.mixtures import Case, Oracle, through_megatron
from tests.support.models import plain_model, plain_scores
from tests.support.processes import on_ranks
from tests.support.training import (
    TEMPERATURE,
    assert_same_update,
    stack,
)

SP = {"sequence_parallel": True}


SIX_LAYOUTS = {  # of four ranks
    "EP4": {"ep": 4},
    "EP4 with CP2": {"ep": 4, "cp": 2},
    "EP2 with PP2": {"ep": 2, "pp": 2},
    "EP2 with PP2 and VPP2": {"ep": 2, "pp": 2, "vpp": 2},
    "EP2 with TP2, ETP1": {"ep": 2, "tp": 2, **SP},
    "EP2 with TP1, ETP2": {"ep": 2, "etp": 2},
}
MORE_LAYOUTS = {
    "DP4": {},
    "EP1 with TP2, ETP1": {"tp": 2, **SP},
    "ETP4 with TP2": {"etp": 4, "tp": 2, **SP},
    "EP2, ETP2 with TP2 and CP2, no SP": {"ep": 2, "etp": 2, "tp": 2, "cp": 2},
    "EP2 with TP2 and PP2, no SP": {"ep": 2, "tp": 2, "pp": 2},
}
CASES = {
    "qwen3 EP4 with CP2": Case("qwen3_moe", "replayed", SIX_LAYOUTS["EP4 with CP2"], "full"),
    "qwen3 EP2 with VPP2": Case(
        "qwen3_moe", "mixed", SIX_LAYOUTS["EP2 with PP2 and VPP2"], "full", 1
    ),
    "qwen3 EP1 with TP2": Case("qwen3_moe", "own", MORE_LAYOUTS["EP1 with TP2, ETP1"]),
    "glm EP2 with a dense stage": Case("glm4_moe", "replayed", {"ep": 2, "pp": 2}, "selective", 1),
    "glm EP4, all on one rank": Case("glm4_moe", "crowded", {"ep": 4}),
    "glm EP4, crowded and idle": Case("glm4_moe", "three crowded", {"ep": 4}),
    "granite ETP2, idle ranks": Case("granitemoe", "two", {"ep": 2, "etp": 2}),
    "qwen2 TP2 without SP": Case("qwen2_moe", "mixed", {"ep": 4, "tp": 2}, balance=1),
    "qwen3_next TP2 and CP2": Case("qwen3_next", "own", {"ep": 2, "tp": 2, "cp": 2, **SP}),
    "deepseek TP2xCP2": Case("deepseek_v3", "own", {"ep": 4, "tp": 2, "cp": 2, **SP}, "full"),
    "moonlight TP2xPP2": Case("moonlight", "own", {"ep": 2, "tp": 2, "pp": 2}),
    "gpt-oss TP2xCP2": Case("gpt_oss", "mixed", {"ep": 2, "etp": 2, "tp": 2, "cp": 2, **SP}),
    "olmoe TP2": Case("olmoe", "replayed", {"ep": 2, "tp": 2, **SP}, balance=1),
}
WIDE_CASES = {
    **{
        f"{family} {name}": Case(family, "own", axes)
        for family in ("qwen3_moe", "glm4_moe")
        for name, axes in (SIX_LAYOUTS | MORE_LAYOUTS).items()
    },
    **{
        f"{family} replayed": Case(family, "mixed", {"ep": 2, "etp": 2, "tp": 2, **SP}, "full", 1)
        for family in MIXTURES
    },
    "qwen3_next PP2": Case("qwen3_next", "own", {"ep": 2, "pp": 2}),
    "qwen3_5 PP2": Case("qwen3_5_moe_text", "own", {"ep": 2, "pp": 2}),
    "qwen3_5 TP2 and CP2": Case("qwen3_5_moe_text", "own", {"ep": 4, "tp": 2, "cp": 2, **SP}),
    "deepseek PP2": Case("deepseek_v3", "own", {"ep": 2, "pp": 2}),
    "gpt-oss PP2": Case("gpt_oss", "own", {"ep": 2, "pp": 2}),
    "moonlight TP2xCP2": Case("moonlight", "own", {"ep": 2, "tp": 2, "cp": 2, **SP}),
    "biases in rounds": Case("gpt_oss", "crowded", {"ep": 4, "tp": 4}),
    "rounds inside recomputation": Case("glm4_moe", "crowded", {"ep": 4, "tp": 2}, "full"),
}


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return cache(lambda family: Oracle(write_family(root / family, family)))


def check(case, ranks, oracles):
    assert all(rank["error"] < 1e-4 for rank in ranks)
    assert_same_update(ranks[0]["update"], oracles(case.family).update(case.samples, case.balance))


def on_four_ranks(cases, oracles, folder, **others):
    calls = {
        name: (through_megatron, oracles(case.family).arguments(case))
        for name, case in cases.items()
    }
    return on_ranks(4, calls | others, folder)


@pytest.fixture(scope="module")
def results(world, oracles, tmp_path_factory):
    qwen = oracles("qwen3_moe")
    delivery = routes_that_arrive, {"folder": qwen.folder, "samples": qwen.samples("replayed")}
    return on_four_ranks(CASES, oracles, tmp_path_factory.mktemp("ranks"), delivery=delivery)


@pytest.fixture(scope="module")
def wide_results(world, oracles, tmp_path_factory):
    return on_four_ranks(WIDE_CASES, oracles, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("family", MIXTURES)
def test_one_rank(world, oracles, family):
    case = Case(family, "own", {})
    check(case, [through_megatron(world, **oracles(family).arguments(case))], oracles)


@pytest.mark.parametrize("name", CASES)
def test_four_ranks(results, oracles, name):
    check(CASES[name], results[name], oracles)


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE_CASES)
def test_the_wide_grid(wide_results, oracles, name):
    check(WIDE_CASES[name], wide_results[name], oracles)


def test_a_rank_that_every_token_picks_gets_a_bounded_number_of_rows(results):
    ranks = results["glm EP4, all on one rank"]
    even = max(rank["tokens"] for rank in ranks) * 3
    rounding = 4 * 3  # each rank's tokens needn't divide by the rounds
    assert even < ranks[0]["rows"] <= 2 * even + rounding


def test_routes_spare_the_balancing_loss_a_pass_even_if_a_stage_has_no_experts(results):
    assert {rank["counting_passes"] for rank in results["glm EP2 with a dense stage"]} == {0}
    assert {rank["counting_passes"] for rank in results["qwen3 EP2 with VPP2"]} == {1}


@pytest.mark.parametrize("is_split", [False, True])
def test_the_trainer_can_replay_its_own_routes(world, oracles, is_split):
    """A critic that runs out of memory splits the packs that it shares with the actor."""
    oracle = oracles("qwen3_moe")
    algorithm = Algorithm(routing_replay="trainer")
    with stack(world, oracle.folder) as s:
        from megarl.training.actor import Actor
        from megarl.training.recovery import Recovery

        actor = Actor(s.load(), algorithm, Optimizer())
        (update,) = s.pack(oracle.samples("replayed"), algorithm)
        actor.network.score(update.packs, "old")
        if is_split:
            recovery = Recovery(s.load())
            recovery.limit = 45
            recovery.run(update, lambda: None)
        assert (len(update.packs) > 1) == is_split
        actor.network.copy_from(s.load(oracle.older))
        actor.network.score(update.packs, "later")
        rerouted = actor.compute_gradients(update)["experts/rerouted_ratio"]
    assert rerouted > 0
    later = plain_model(oracle.older, torch.float64)
    for pack, samples in zip(update.packs, update.samples, strict=True):
        expected = []
        for sample in samples:
            _, own, _ = plain_routing(oracle.model, replace(sample, inputs={}))
            recorded = replace(sample, inputs={ROUTES: own.numpy()})
            expected += plain_scores(later, recorded, TEMPERATURE)[0].tolist()
        assert pack.columns["later"] == pytest.approx(expected, abs=1e-4)


def test_without_replay_routes_are_ignored(world, oracles):
    oracle = oracles("mixtral")
    samples = with_random_routes(oracle.samples("own"), oracle.spec)
    with stack(world, oracle.folder) as s:
        (update,) = s.pack(samples, Algorithm(routing_replay="none"))
        s.load().score(update.packs, "ours")
    (pack,) = update.packs
    assert pack.columns["ours"] == pytest.approx(pack.columns["engine"], abs=1e-4)


def routes_that_arrive(world, folder, samples):
    with stack(world, folder, pp=2) as s:
        (update,) = s.pack(samples)
        return {sample.key: sample.inputs[ROUTES] for held in update.samples for sample in held}


def test_a_stage_gets_only_its_own_layers_routes(results, oracles):
    """Layers 0, 2 and 3 of four have experts."""
    samples = {sample.key: sample for sample in oracles("qwen3_moe").samples("replayed")}
    for rank, arrived in enumerate(results["delivery"]):
        layers = [0] if rank < 2 else [1, 2]
        assert 0 < len(arrived) < len(samples)
        for key, routes in arrived.items():
            assert np.array_equal(routes, samples[key].inputs[ROUTES][:, layers])
