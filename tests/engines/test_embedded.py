import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.data.sample import Key
from megarl.engines.embedded import EmbeddedEngine, distribution
from megarl.engines.engine import Sampling
from megarl.errors import RunError
from megarl.models.spec import read_spec
from megarl.rollout.order import request_seed
from tests.support.engines import (
    PLAIN,
    check_engine,
    draws,
    generate,
    load,
    rest_of,
    started,
    tokens,
)
from tests.support.models import plain_model, plain_scores, write_model
from tests.support.processes import on_ranks


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [write_model(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1)]
    defaults = {"do_sample": True, "top_k": 1, "temperature": 0.1, "repetition_penalty": 9.0}
    (folders[0] / "generation_config.json").write_text(json.dumps(defaults))  # must be ignored
    return folders


def start(world, folder):
    engine = EmbeddedEngine(read_spec(folder, 1), torch.float32, world.device)
    load(engine, plain_model(folder), world.device, torch.float32)
    return engine


def contract(world, folders, tp):
    return check_engine(start(world, folders[0]), world, folders, torch.float32, 1e-5, tp)


def ragged(world, folder, tp=1, prompts=7):
    sampling = replace(PLAIN, stop_ids=(5, 6, 7, 8), max_tokens=80)
    return generate(start(world, folder), world, draws(*range(1, prompts + 1)), 2, sampling, tp)


def test_the_engine_contract(world, folders):
    assert contract(world, folders, 1)


def test_output_does_not_depend_on_the_ranks(world, folders, tmp_path):
    cases = {
        "four replicas": (ragged, {"folder": folders[0]}),
        "two replicas": (ragged, {"folder": folders[0], "tp": 2}),
        "idle replicas": (ragged, {"folder": folders[0], "prompts": 1}),
        "contract": (contract, {"folders": folders, "tp": 2}),
    }
    results, alone = on_ranks(4, cases, tmp_path), ragged(world, folders[0])
    assert all(results.pop("contract"))
    assert len(alone) == 14
    for name, (samples, *_) in results.items():
        assert tokens(samples) == tokens(alone[:2] if name == "idle replicas" else alone)
        for ours, theirs in zip(samples, alone, strict=False):
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


@pytest.mark.parametrize("keep", [False, True])
def test_a_pause_changes_no_token(keep, world, folders):
    engine, sampling = start(world, folders[0]), replace(PLAIN, max_tokens=150, stop_ids=(9,))
    runner, samples, version = started(engine, draws(4, 9), 4, sampling, keep), [], 0
    while runner:
        samples += runner.step()
        runner.pause()
        runner.resume(version := version + 1)
    assert max(s.versions[-1] for s in samples) >= 2
    samples.sort(key=lambda s: s.key)
    assert tokens(samples) == tokens(generate(engine, world, draws(4, 9), 4, sampling))


@pytest.mark.parametrize("losses", [1, 2])
def test_a_lost_request_is_run_again_once(losses, world, folders, monkeypatch):
    engine, lost = start(world, folders[0]), iter([True] * losses)
    expected, submit = generate(engine, world, draws(4, 9), 8, PLAIN), engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda r: (r.key == (1, 3) and next(lost, 0)) or submit(r)
    )
    runner = started(engine, draws(4, 9), 8, PLAIN)
    if losses == 1:
        assert tokens(rest_of(runner)) == tokens(expected)
    else:
        with pytest.raises(RunError, match="lost sample 3 of group 1 twice"):
            rest_of(runner)


def test_draws_follow_the_models_distribution(world, folders):
    samples = generate(
        start(world, folders[0]), world, draws(3), 4000, replace(PLAIN, max_tokens=1)
    )
    ids, first, counts = np.unique(tokens(samples), return_index=True, return_counts=True)
    model = plain_model(folders[0])
    expected = np.array(
        [4000 * plain_scores(model, samples[i], 0.6)[0].exp().item() for i in first]
    )
    assert len(ids) > 30
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.65}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_distribution_by_hand(options, expected):
    logits = torch.tensor([math.log(n) for n in (1, 4, 2, 3)])
    assert distribution(logits, Sampling(1, (), **options)).exp().tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_every_request_has_its_own_seed():
    grid = [
        (s, e, Key(g, m))
        for s in range(4)
        for e in range(-1, 3)
        for g in range(8)
        for m in range(8)
    ]
    assert len({request_seed(*point) for point in grid}) == len(grid)
