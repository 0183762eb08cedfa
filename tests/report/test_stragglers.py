"""Slow replicas are named, and busy ones are not."""

import json
import os
import time

import pytest

from megarl.report.page import page
from megarl.report.stragglers import find_stragglers
from megarl.report.summary import Findings
from tests.report.written import step, write_run
from tests.support.processes import megarl

# Seconds, then calls, tokens read, tokens scored and pairs.
USUAL = [4, 10, 1000, 500, 10**6]
CASES = {
    "the same work in more time": ([6, 10, 1000, 500, 10**6], 1.5),
    "half the work in the same time": ([4, 5, 500, 250, 10**6 / 2], 2),
    "twice the tokens": ([7, 10, 2000, 1000, 2 * 10**6], None),
    "longer samples": ([7, 10, 1000, 500, 4 * 10**6], None),
    "few tokens for its calls": ([1.3, 10, 100, 50, 10**5], None),
    "a little slower": ([4.4, 10, 1000, 500, 10**6], None),
    "idle": ([0, 0, 0, 0, 0], None),
}


def run_with(path, row, steps=11):
    paces = {"engine": {"a": USUAL, "odd": row, "b": USUAL}}
    return write_run(path, [step(train=1)] * steps, spans=[["gen", 0, 1]], paces=paces)


@pytest.mark.parametrize(("row", "slowdown"), CASES.values(), ids=CASES)
def test_only_time_beyond_the_work_counts(tmp_path, row, slowdown):
    found = [(each.name, each.slowdown) for each in find_stragglers(run_with(tmp_path, row))]
    assert found == ([("odd", slowdown)] if slowdown else [])


def test_a_straggler_is_steady_and_is_shown(tmp_path):
    slow, _ = CASES["the same work in more time"]
    assert not find_stragglers(run_with(tmp_path, slow, steps=5))  # the first is a warm-up
    run = run_with(tmp_path, slow)
    findings = Findings.of(run)
    for text in (findings.as_text(), page([findings], None)):
        assert "Straggler: odd took at least 1.50× as long" in text
    for record in run.detailed[-4:]:
        record.paces["engine"]["odd"] = USUAL
    assert not find_stragglers(run)


def test_the_report_says_where_it_looked_and_found_none(tmp_path):
    def texts(row, steps):
        findings = Findings.of(run_with(tmp_path, row, steps))
        return findings.as_text(), page([findings], None)

    assert all("No straggler among the engine replicas." in text for text in texts(USUAL, 6))
    slow, _ = CASES["the same work in more time"]
    assert not any("No straggler" in text for text in (*texts(USUAL, 5), *texts(slow, 6)))


def slow_down():
    """Every pass and engine step sleeps, to drown the machine's noise. Two sleep for longer."""
    from megarl.engines.embedded import EmbeddedEngine
    from megarl.training.actor import Actor

    def delay(owner, name, seconds, slow_rank):
        method = getattr(owner, name)

        def delayed(*arguments):
            time.sleep(seconds * (6 if os.environ["RANK"] == slow_rank else 1))
            return method(*arguments)

        setattr(owner, name, delayed)

    delay(Actor, "_accumulate", 0.15, slow_rank="1")
    delay(EmbeddedEngine, "step", 0.05, slow_rank="0")


@pytest.mark.slow
def test_planted_stragglers_are_named_in_a_real_run(tmp_path):
    settings = ["run={steps: 6, save_every: 0}", "data.val=[]", f"run.dir={tmp_path}"]
    megarl("train", "tiny", *settings, ranks=2, before=slow_down)
    (run,) = json.loads(megarl("report", tmp_path, "--json").stdout)["runs"]
    names = sorted(each["name"].partition(" on ")[0] for each in run["stragglers"])
    assert names == ["engine replica 0 (rank 0", "trainer replica 1 (rank 1"]
