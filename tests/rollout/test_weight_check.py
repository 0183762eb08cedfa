"""Stale samples can't show that an engine lacks the trainer's weights, so those are compared."""

import pytest

from tests.support.runs import train, write_inputs

ALARM = "differs from the trainer's"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def _lose_later_weights_on_rank_1():
    import os

    from megarl.engines.embedded import EmbeddedEngine

    load = EmbeddedEngine.load_weights

    def load_once(self, buckets, experts):
        load(self, buckets)
        self.load_weights = lambda buckets, experts: list(buckets)

    if os.environ["RANK"] == "1":
        EmbeddedEngine.load_weights = load_once


def test_a_sound_sync_raises_no_alarm():
    assert "warning" not in train("rollout.max_staleness=3").stderr


def test_an_engine_that_keeps_its_first_weights_is_noticed_at_every_step():
    done = train("rollout={max_staleness: 3, sync_weights: false}")
    assert done.stderr.count(ALARM) == 4


def test_one_engine_among_several_is_noticed():
    done = train("rollout.max_staleness=3", ranks=2, before=_lose_later_weights_on_rank_1)
    assert "after step 1, an engine's" in done.stderr
