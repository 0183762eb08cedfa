"""Rewards on other nodes, against a stand-in for Ray whose actors can fall silent."""

from types import SimpleNamespace

import pytest

from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import RunError
from megarl.rewards.response import Response, Task
from megarl.rewards.score import Score

rewards = pytest.importorskip("megarl.rollout.remote.rewards")


class FakeRay:
    """One node. Its first `silent` actors never answer. The others score a response's length."""

    def __init__(self, silent):
        self.silent = silent
        self.killed = 0

    def nodes(self):
        return [{"Alive": True, "NodeID": "a", "NodeManagerAddress": "far", "Resources": {}}]

    def remote(self, **options):
        actor = SimpleNamespace(
            start=SimpleNamespace(remote=lambda *arguments: lambda: 1),
            exchange=SimpleNamespace(remote=self._exchange),
        )
        return lambda actor_class: SimpleNamespace(remote=lambda: actor)

    def _exchange(self, tasks):
        scores = {key: [Score(len(task.responses[0].text), {})] for key, task in tasks.items()}
        return lambda: (scores, 0.0)

    def wait(self, calls, **options):
        return ([], calls) if self.killed < self.silent else (calls, [])

    def get(self, call, **options):
        return call()

    def kill(self, actor):
        self.killed += 1


def scores_with(monkeypatch, ray):
    monkeypatch.setattr(rewards, "ray", ray)
    monkeypatch.setattr(rewards, "NodeAffinitySchedulingStrategy", lambda *_, **__: None)
    monkeypatch.setattr(rewards, "_SILENT_SECONDS", 0.0)
    pool = rewards.ClusterPool(Reward(nodes="all"), 0, 1)
    for response in ("a", "bbb"):
        pool.submit(
            response, Task(None, [Response(Row("?", "default", "4", {}, "here"), response)])
        )
    return {key: score.value for _ in range(5) for key, [score] in pool.ready().items()}


def test_a_silent_node_is_named_and_its_rewards_run_again(monkeypatch, capfd):
    assert scores_with(monkeypatch, FakeRay(silent=2)) == {"a": 1, "bbb": 3}
    assert capfd.readouterr().err.count("the reward workers on far were lost") == 2


def test_a_node_that_stays_silent_ends_the_run(monkeypatch):
    with pytest.raises(RunError, match=r"on far were lost 3 times.*gave no answer"):
        scores_with(monkeypatch, FakeRay(silent=3))
