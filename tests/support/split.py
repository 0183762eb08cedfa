"""Split runs whose replicas are killed. The hooks are for `megarl(before=...)`."""

import itertools
import os
from contextlib import suppress
from functools import partial

import psutil

from tests.support.faults import at
from tests.support.processes import read_jsonl

REPLICA, SCORER = "megarl.rollout.remote.server", "ray::_Actor"


def descendants(word):
    """The oldest first."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * any(word in part for part in process.cmdline())
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def kill(word=REPLICA):
    (victim := descendants(word)[0]).kill()
    print(f"killed process {victim.pid}", flush=True)


def kill_in_update(step, word=REPLICA):
    return at(f"step {step} update_actor", kill, word)


def kill_in_transfer(step):
    """After the first bucket of that step's weights."""
    return partial(_arm_transfer, step)


def _arm_transfer(step):
    from megarl.rollout.remote.fleet import Split

    load = Split.load_weights

    def fatal(buckets):
        for number, bucket in enumerate(buckets):
            if number == 1:
                kill()
            yield bucket

    def loading(self, buckets, version, experts):
        nonlocal step
        if version == step and os.environ["RANK"] == "0":
            buckets, step = fatal(buckets), None
        load(self, buckets, version, experts)

    Split.load_weights = loading


def all_of(*hooks):
    return partial(_call_all, hooks)


def _call_all(hooks):
    for hook in hooks:
        hook()


def check_samples(run, steps, prompts, size, bound):
    """Each step has whole groups, none comes twice, and the bound holds. Returns the most lag."""
    seen, lags = [], []
    for step in range(1, steps + 1):
        samples = read_jsonl(run / f"samples/step_{step}.jsonl")
        assert len({s["group"] for s in samples}) == prompts
        seen += [s["group"] for s in samples]
        lags += [step - 1 - s["versions"][0] for s in samples]
    assert sorted(seen) == sorted([*range(steps * prompts)] * size)
    assert min(lags) >= 0 and max(lags) <= bound
    return max(lags)


def kill_among_experts(call):
    """As trainer rank 0 begins its all-to-all of this number."""
    return partial(_arm_experts, call)


def _arm_experts(call):
    from megarl.rollout.remote.link import Link

    send = Link.all_to_all
    calls = itertools.count()

    def sending(self, buffers):
        if next(calls) == call and os.environ["RANK"] == "0":
            kill()
        send(self, buffers)

    Link.all_to_all = sending
