"""The real rollout manager and scheduler, over random lengths, delays, losses and resumes."""

import random
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megarl.config.load import validate
from megarl.data.prompts import Prompt
from megarl.data.row import Row
from megarl.data.sample import Key
from megarl.errors import RunError
from megarl.job import Job
from megarl.monitor.monitor import Monitor
from megarl.rollout import manager
from megarl.rollout.fleet import Colocated
from megarl.rollout.order import request_seed
from megarl.rollout.remote import scheduler
from tests.support import scripted

STAGES = [{"tokens": 6}, {"tokens": 12, "from_step": 3, "samples_per_prompt": 3}]
BOTH_WAYS = pytest.mark.parametrize("remote", [False, True], ids=["colocated", "remote"])


@pytest.fixture(autouse=True)
def _scripted(monkeypatch):
    def start_rewards(config, world):
        chance = random.Random(f"{config.run.seed} {world.rank}")
        return scripted.Pool(chance, slowest=config.run.seed % 3 * 5)

    monkeypatch.setattr(manager, "start_rewards", start_rewards)
    monkeypatch.setattr(scheduler, "POLL_SECONDS", 0.002)


def make_job(truths, seed, rollout, dynamic, **run):
    """A prompt is one token, its own number."""
    prompts = [
        Prompt(Row("", "made", truth, {}, f"row {i}"), np.array([i], np.int32))
        for i, truth in enumerate(truths)
    ]
    rollout = {"samples_per_prompt": 2, "max_response_tokens": STAGES} | rollout
    settings = {"model": {"path": "none"}, "rollout": rollout, "run": {"seed": seed, **run}}
    config = validate(settings | {"algorithm": {"dynamic_sampling": dynamic}})
    tokenizer = SimpleNamespace(decode_response=str, stop_ids=())
    return Job(config, None, None, None, {}, tokenizer, prompts, prompts[:2], [], [])


def attempt(job, world, remote, steps, state, most):
    """The loop, for `most` steps after `steps`. Returns each point that a save could record."""
    settings, chance = job.config.rollout, random.Random(job.config.run.seed + len(steps))
    slots, keeps = chance.choice([2, 99]), settings.keep_kv_cache

    def on_token():
        assert world.pulse.where.endswith(("gen", "testing")), "generation in another phase"

    fleet = Colocated(scripted.Engine(slots, on_token), world, settings)
    if remote:
        fleet = scripted.Remote(slots, keeps, world, random.Random(chance.random()))
    monitor, step, saves = Monitor(job, job.config, world), len(steps), []

    def sync():
        it.load_weights([{"version": torch.tensor(version)}], version)

    with closing(manager.RolloutManager(job, fleet, world, monitor, sync)) as it:
        version = step
        if state:
            it.restore(state)
        sync()
        while len(saves) < 2 * most and not job.ends(step, it.trained):
            stage = settings.stages[(step := step + 1) >= 3]
            batch = [s for part in world.gather(it.samples(step, stage).held) for s in part]
            it.pause()
            check_step(job, step, batch, last=job.ends(step, it.trained))
            time.sleep(chance.choice([0, 0.002]) * remote)  # the update
            saves.append((steps := [*steps, batch], it.state()))
            version = step
            sync()
            if chance.random() < 0.3:
                seen = [s for part in world.gather(it.validate(stage).held) for s in part]
                assert sorted(s.key for s in seen) == [(0, 0), (1, 0)]
                assert {token for s in seen for token in s.response_ids} == {step}
            saves.append((steps, it.state()))
    return saves, job.ends(step, it.trained)


def check_step(job, step, batch, last):
    settings, sizes = job.config.rollout, Counter(s.key.group for s in batch)
    assert 0 < len(sizes) <= settings.prompts_per_step
    assert last or len(sizes) == settings.prompts_per_step
    for s in batch:
        assert 0 <= step - 1 - s.response_ids.min() <= settings.max_staleness, "the bound"
        assert s.versions.tolist() == s.response_ids.tolist()
        # Whole, however often it was paused or lost, and cut by the stage of its group's size.
        seed = request_seed(job.config.run.seed, s.key.group // len(job.train), s.key)
        tokens = min(scripted.length(seed), {2: 6, 3: 12}[sizes[s.key.group]])
        assert s.logprobs.tolist() == [-n for n in range(1, tokens + 1)]
    assert sorted(s.key for s in batch) == sorted(Key(g, m) for g in sizes for m in range(sizes[g]))


def check_run(seed, remote):
    chance, dynamic = random.Random(seed), seed % 2
    truths = [chance.choice(["dull", "mixed"]) for _ in range(chance.randint(2, 12))]
    epochs, steps, state, origin, size = chance.randint(1, 3), [], None, (0, 0), None
    filters = {"metric": "score", "max_rounds": None} if dynamic else {}
    ended = discards = False
    while not ended:  # each attempt has other settings
        ranks, tp = chance.choice([(1, 1), (1, 1), (2, 1), (4, 2)])
        rollout = {
            "max_staleness": chance.choice([0, 1, 1, 2, 4]),
            "prompts_per_step": chance.randint(1, 4),
            "samples_in_flight": chance.choice([None, 1, 99]),
            "keep_kv_cache": chance.random() < 0.5,
            "tp": tp,
            "samples_per_replica": (None, 1, 3)[seed % 3],
        }
        discards |= dynamic and not rollout["max_staleness"]  # a round's surplus, as in DAPO
        if state and rollout["prompts_per_step"] != size:
            origin = (len(steps), state["prompts"]["trained"])
        job = replace(make_job(truths, seed, rollout, filters, epochs=epochs), origin=origin)
        size, given = rollout["prompts_per_step"], (remote, steps, state, chance.randint(1, 8))
        saves, ended = scripted.on_ranks(ranks, lambda w, j=job, g=given: attempt(j, w, *g))
        steps, state = saves[-1] if ended else chance.choice(saves)

    def turns(batches):
        firsts = (s for batch in batches for s in batch if s.key.member == 0)
        return [(s.key.group // len(truths), s.prompt_ids[0]) for s in firsts]

    assert len(set(turns(steps))) == len(turns(steps)), "a prompt was repeated"
    wanted = {i for i, truth in enumerate(truths) if not dynamic or truth != "dull"}
    assert {i for _, i in turns(steps[:-1])} <= wanted
    lost = {(epoch, i) for epoch in range(epochs) for i in wanted} - set(turns(steps))
    assert discards or not lost
    return max(step - s.versions[0] for step, batch in enumerate(steps) for s in batch)


@BOTH_WAYS
def test_the_bound_holds_and_no_prompt_is_lost_or_repeated(remote):
    assert {check_run(seed, remote) for seed in range(30)} >= {0, 1, 2}


@BOTH_WAYS
@pytest.mark.parametrize("staleness", [0, 2])
def test_failures_stop_the_run_as_soon_as_they_are_too_many(remote, staleness):
    """The other rewards never come back, as when each has hours of time-outs ahead of it."""
    rollout = {"max_staleness": staleness, "prompts_per_step": 4}
    job = make_job(["fails", "never", "never", "never"], 1, rollout, {}, steps=3)
    with pytest.raises(RunError, match="judge"):
        scripted.on_ranks(1, lambda world: attempt(job, world, remote, [], None, 1))


@BOTH_WAYS
@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("truth", "rounds", "cause"),
    [("dull", 3, "too easy or too hard"), ("fails", 3, "judge"), ("fails", None, "judge")],
)
def test_dynamic_sampling_that_finds_nothing_names_the_cause(
    remote, staleness, truth, rounds, cause
):
    rollout = {"max_staleness": staleness, "prompts_per_step": 2}
    job = make_job([truth] * 4, 1, rollout, {"metric": "score", "max_rounds": rounds}, steps=3)
    with pytest.raises(RunError, match=cause):
        scripted.on_ranks(1, lambda world: attempt(job, world, remote, [], None, 1))
