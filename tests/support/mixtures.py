"""One update of a model with experts, in megarl and in float64 transformers."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.data.sample import ROUTES
from megarl.models.spec import read_spec
from tests.support.experts import trained_routing, with_random_routes
from tests.support.models import make_samples, plain_model, plain_scores, with_inserted_tokens
from tests.support.training import (
    TEMPERATURE,
    nudged,
    plain_update,
    stack,
)

GROUPS = [(19, [1, 23, 4]), (3, [30, 2]), (1, [6]), (2, [6])]
PLAIN = {"entropy_coef": 0.05, "kl": {"coef": 0.3, "estimator": "exact"}}


class Case(NamedTuple):
    family: str
    samples: str  # a kind in `Oracle.samples`
    axes: dict
    recompute: str = "none"
    balance: float = 0  # with it goes a z-loss


class Oracle:
    """A family's model, an older one, and what transformers makes of them."""

    def __init__(self, folder, groups=GROUPS, budget=45, older=None):
        self.folder = folder
        self.older = older or nudged(folder, folder.with_name(f"{folder.name}-older"), 0.05)
        self.groups = groups
        self.budget = budget
        self.spec = read_spec(self.folder, 1)
        self.model = plain_model(self.folder, torch.float64)
        self.samples = cache(self._samples)
        self.update = cache(self._update)

    def _samples(self, kind):
        """Their log-probs are the model's own."""
        samples = make_samples(self.groups)
        if kind == "two":
            samples = samples[3:5]
        if kind == "three crowded":  # of one length, so that four ranks need rounds
            samples = make_samples([(3, [9, 9, 9])])
        if kind in ("replayed", "mixed"):
            samples = with_random_routes(with_inserted_tokens(samples), self.spec)
        if kind == "mixed":  # one has no routes, and one has others than its group for the prompt
            samples[3].inputs = {}
            samples[2:3] = with_random_routes(samples[2:3], self.spec, seed=1)
        if "crowded" in kind:
            samples = with_random_routes(samples, self.spec, among=self.spec.router.top_k)
        with torch.no_grad():
            exact = [plain_scores(self.model, sample, TEMPERATURE)[0] for sample in samples]
        return [replace(s, logprobs=x.float().numpy()) for s, x in zip(samples, exact, strict=True)]

    def _update(self, kind, balance):
        samples = self.samples(kind)
        algorithm = PLAIN | {"balance_coef": balance, "router_z_coef": balance / 50}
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
        given["budget"] = self.budget
        return given | {"balance": case.balance, "recompute": case.recompute, **case.axes}


def through_megatron(world, folder, older, samples, budget, balance, recompute, **axes):
    """The update, this rank's largest error in a log-prob, and its most rows at once."""
    with stack(world, folder, **axes) as s, pytest.MonkeyPatch.context() as patch:
        from megarl.models import routed_experts
        from megarl.training.actor import Actor

        rows = [0]
        apply_experts = routed_experts.apply_experts
        patch.setattr(
            routed_experts,
            "apply_experts",
            lambda *a, **k: rows.append(a[-1]) or apply_experts(*a, **k),
        )
        algorithm = Algorithm(**PLAIN, balance_coef=balance, router_z_coef=balance / 50)
        actor = Actor(s.load(recompute=recompute), algorithm, Optimizer())
        actor.reference = s.load(older)
        (update,) = s.pack(samples, algorithm, budget)
        actor.network.score(update.packs, "ours")
        actor.reference.score(update.packs, "old")
        has_gradients = []  # of each of the actor's runs in the update
        run = actor.network.run
        patch.setattr(
            actor.network,
            "run",
            lambda *a: has_gradients.append(torch.is_grad_enabled()) or run(*a),
        )
        metrics = actor.compute_gradients(update) | {"norm": actor.gradient_norm()}
        gradients = s.whole(actor.gradient_shards())
        gradients = {name: g for name, g in gradients.items() if "e_score" not in name}
        scored = update.packs if s.groups.reports else []
        errors = [abs(pack.columns["ours"] - pack.columns["engine"]) for pack in scored]
        return {
            "update": (metrics, gradients if world.rank == 0 else None),
            "error": np.concatenate([[0], *errors]).max(),
            "rows": max(rows),
            "counting_passes": has_gradients.count(False),
            "tokens": max(len(pack.tokens) for pack in update.packs),
        }
