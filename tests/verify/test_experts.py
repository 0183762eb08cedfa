"""`megarl verify` with experts: sound layouts pass, and faults in routes and experts don't."""

import json
import shutil

import numpy as np
import pytest

from megarl.builtin.tiny_model import tiny_model
from megarl.data.sample import Key, Sample
from megarl.reshard.expert_weights import ExpertWeights
from megarl.verify.replay import context_weights, share_differing
from tests.support.families import write_family
from tests.support.processes import megarl

pytestmark = pytest.mark.usefixtures("world")


def verify(folder, family, settings="", **options):
    write_family(folder, family, vocab_size=15)
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    arguments = [f"model.path={folder}", "rollout.max_response_tokens=12", *settings.split()]
    done = megarl("verify", "tiny", "--json", *arguments, **options)
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


SLOW = pytest.mark.slow
BY_EXPERTS = "rollout.tp=2 rollout.expert_parallel=true"


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("glm4_moe", 2, f"parallel.etp=2 {BY_EXPERTS} model.dtype=bfloat16 --layers=3"),
        ("granitemoe", 2, "parallel.ep=2 rollout.tp=2 memory.engine_sleep=true"),
        pytest.param("qwen3_moe", 4, f"parallel.ep=2 parallel.pp=2 {BY_EXPERTS}", marks=SLOW),
        pytest.param("qwen2_moe", 4, "parallel.ep=2 parallel.tp=2 rollout.tp=2", marks=SLOW),
        pytest.param("mixtral", 1, "algorithm.routing_replay=none", marks=SLOW),
        pytest.param("olmoe", 1, "model.dtype=bfloat16", marks=SLOW),
    ],
)
def test_a_sound_layout_passes(family, ranks, settings, tmp_path):
    checks = verify(tmp_path, family, settings, ranks=ranks)
    print({name: f"{check['error']:.2g} of {check['limit']:.2g}" for name, check in checks.items()})
    assert [check["ok"] for check in checks.values()] == [True] * 12


def shift_the_routes():
    from megarl.rollout import runner

    extend = runner._extend_routes
    runner._extend_routes = lambda sample, routes: extend(sample, np.roll(routes, 1, axis=0))


def swap_two_experts_at_the_source():
    """Their fingerprints are swapped too, so that the sync itself sees nothing wrong."""
    from megarl.reshard import expert_source

    read = expert_source._trainer_weights

    def swapped(*arguments):
        weights = read(*arguments)
        stacked = weights.layers[1]
        wrong = stacked._replace(down=stacked.down[[0, 2, 1, 3]])
        return ExpertWeights(weights.shard, {**weights.layers, 1: wrong})

    expert_source._trainer_weights = swapped


def test_routes_of_the_wrong_tokens_fail(tmp_path):
    checks = verify(tmp_path, "mixtral", status=1, before=shift_the_routes)
    failed = [name for name, check in checks.items() if not check["ok"]]
    assert failed == ["engine routes", "engine log-probs"]


def test_copies_of_a_near_tie_count_once():
    """Three samples share two tokens. One of two layers routes the first of them otherwise."""
    prompt = np.array([1, 5])
    blank = np.zeros(2), np.zeros(2)
    samples = [
        Sample(Key(0, member), prompt, np.array(response), *blank, "length", 0.0)
        for member, response in enumerate([[5, 2], [5, 3], [4, 2]])
    ]
    weights = context_weights(samples)
    assert weights.tolist() == [1 / 3, 1 / 3, 1 / 2] * 2 + [1 / 3, 1 / 3, 1]
    preferred = np.zeros((3, 2, 1), int)
    routes = preferred.copy()
    routes[0, 1] = 1
    assert share_differing([routes] * 3, [preferred] * 3, weights) == pytest.approx(1 / 8)


def test_a_misplaced_expert_fails(tmp_path):
    checks = verify(tmp_path, "mixtral", status=1, before=swap_two_experts_at_the_source)
    weights = checks["engine weights"]
    assert weights["error"] == 2
    assert weights["tensor"] == "model.layers.1.block_sparse_moe.experts.1.w2.weight"
