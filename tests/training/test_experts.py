"""Updates of models with experts against float64 transformers, in every kind of layout."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.data.sample import ROUTES
from megarl.models.spec import read_spec
from tests.support.experts import plain_routing, trained_routing, with_random_routes
from tests.support.families import MIXTURES, write_family
from tests.support.models import make_samples, plain_model, plain_scores, with_inserted_tokens
from tests.support.processes import on_ranks
from tests.support.training import (
    TEMPERATURE,
    assert_same_update,
    nudged,
    plain_update,
    stack,
)

GROUPS = [(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])]
PLAIN = {"entropy_coef": 0.05, "kl": {"coef": 0.3, "estimator": "exact"}}
SP = {"sequence_parallel": True}


class Case(NamedTuple):
    family: str
    samples: str  # a kind in `Oracle.samples`
    axes: dict
    recompute: str = "none"
    balance: float = 0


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
    "granite ETP2, idle ranks": Case("granitemoe", "two", {"ep": 2, "etp": 2}),
    "qwen2 TP2 without SP": Case("qwen2_moe", "mixed", {"ep": 4, "tp": 2}, balance=1),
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
    "rounds inside recomputation": Case("glm4_moe", "crowded", {"ep": 4, "tp": 2}, "full"),
}


class Oracle:
    """A family's model, an older one, and what transformers makes of them."""

    def __init__(self, root, family):
        self.folder = write_family(root / family, family)
        self.older = nudged(self.folder, root / f"{family}-older", 0.05)
        self.spec = read_spec(self.folder, 1)
        self.model = plain_model(self.folder, torch.float64)
        self.samples = cache(self._samples)
        self.update = cache(self._update)

    def _samples(self, kind):
        """Their log-probs are the model's own."""
        samples = make_samples(GROUPS)
        if kind == "two":
            samples = samples[3:5]
        if kind in ("replayed", "mixed"):
            samples = with_random_routes(with_inserted_tokens(samples), self.spec)
        if kind == "mixed":  # one has no routes, and one has others than its group for the prompt
            samples[3].inputs = {}
            samples[2:3] = with_random_routes(samples[2:3], self.spec, seed=1)
        if kind == "crowded":
            samples = with_random_routes(samples, self.spec, among=self.spec.router.top_k)
        with torch.no_grad():
            exact = [plain_scores(self.model, sample, TEMPERATURE)[0] for sample in samples]
        return [replace(s, logprobs=x.float().numpy()) for s, x in zip(samples, exact, strict=True)]

    def _update(self, kind, balance):
        samples = self.samples(kind)
        algorithm = PLAIN | {"balance_coef": balance}
        metrics, gradients = plain_update(
            self.folder, self.older, samples, algorithm, torch.float64
        )
        _, own, used = trained_routing(self.model, samples)
        counts = torch.nn.functional.one_hot(used, self.spec.router.experts).double().sum((0, 2))
        metrics["experts/load_imbalance"] = (counts.amax(1) / counts.mean(1)).mean().item()
        replayed = sum(len(sample.logprobs) for sample in samples if ROUTES in sample.inputs)
        metrics["experts/replayed_ratio"] = replayed / len(used)
        if replayed:
            differs = (own.sort(2).values != used.sort(2).values).any(2)
            metrics["experts/rerouted_ratio"] = differs.double().mean(1).sum().item() / replayed
        return metrics, gradients

    def arguments(self, case):
        given = {"folder": self.folder, "older": self.older, "samples": self.samples(case.samples)}
        return given | {"balance": case.balance, "recompute": case.recompute, **case.axes}


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return cache(lambda family: Oracle(root, family))


def through_megatron(world, folder, older, samples, balance, recompute, **axes):
    """The update, this rank's largest error in a log-prob, and its most rows at once."""
    with stack(world, folder, **axes) as s, pytest.MonkeyPatch.context() as patch:
        from megarl.models import routed_experts
        from megarl.training.actor import Actor

        rows = [0]
        apply_experts = routed_experts.apply_experts
        patch.setattr(
            routed_experts, "apply_experts", lambda *a: rows.append(a[-1]) or apply_experts(*a)
        )
        algorithm = Algorithm(**PLAIN, balance_coef=balance)
        actor = Actor(s.load(recompute=recompute), algorithm, Optimizer())
        actor.reference = s.load(older)
        (update,) = s.pack(samples, algorithm, budget=45)
        actor.network.score(update.packs, "ours")
        actor.reference.score(update.packs, "old")
        metrics = actor.compute_gradients(update) | {"norm": actor.gradient_norm()}
        gradients = s.whole(actor.gradient_shards())
        gradients = {name: g for name, g in gradients.items() if "e_score" not in name}
        scored = update.packs if s.groups.reports else []
        errors = [abs(pack.columns["ours"] - pack.columns["engine"]) for pack in scored]
        return {
            "update": (metrics, gradients if world.rank == 0 else None),
            "error": np.concatenate([[0], *errors]).max(),
            "rows": max(rows),
            "tokens": max(len(pack.tokens) for pack in update.packs),
        }


def check(case, ranks, oracles):
    assert all(rank["error"] < 1e-4 for rank in ranks)
    assert_same_update(ranks[0]["update"], oracles(case.family).update(case.samples, case.balance))


def on_four_ranks(cases, oracles, folder):
    calls = {
        name: (through_megatron, oracles(case.family).arguments(case))
        for name, case in cases.items()
    }
    return on_ranks(4, calls, folder)


@pytest.fixture(scope="module")
def results(world, oracles, tmp_path_factory):
    return on_four_ranks(CASES, oracles, tmp_path_factory.mktemp("ranks"))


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


def test_the_trainer_can_replay_its_own_routes(world, oracles):
    oracle = oracles("qwen3_moe")
    algorithm = Algorithm(routing_replay="trainer")
    with stack(world, oracle.folder) as s:
        from megarl.training.actor import Actor

        actor = Actor(s.load(), algorithm, Optimizer())
        (update,) = s.pack(oracle.samples("replayed"), algorithm, budget=45)
        actor.network.score(update.packs, "old")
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
