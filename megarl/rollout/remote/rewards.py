"""Reward pools in Ray actors, one on each of the cluster's nodes."""

import math
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megarl.cluster.ray_place import passed_variables
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import InputError, RunError
from megarl.monitor.console import warn
from megarl.rewards.pool import RewardPool, Sources, read_sources
from megarl.rewards.scorer import Score
from megarl.rewards.waiting import IMPORT_SECONDS, Stopwatch

MOST_LOSSES = 3  # of one node's actor in a row, with no score in between
_WAIT_SECONDS = 0.05
_SILENT_SECONDS = 120.0  # for a call that waits no longer than the above, or a new actor's first


class _Actor:
    """One node's pool."""

    def start(
        self, settings: Reward, share: int, sources: Sources, variables: dict[str, str], folder: str
    ) -> int:
        os.environ.update(variables)
        os.chdir(folder)
        self.pool = RewardPool(settings, share, sources)
        self.counted = 0.0
        return self.pool.size

    def exchange(self, tasks: dict[Any, tuple[Row, str]]) -> tuple[dict[Any, Score], float]:
        """The new scores, and the workers' time since the last call."""
        for key, task in tasks.items():
            self.pool.submit(key, *task)
        scores = self.pool.ready(_WAIT_SECONDS)
        before = self.counted
        self.counted = self.pool.seconds
        return scores, self.counted - before


@dataclass
class _Node:
    """A node's actor, and the responses that it has yet to score."""

    id: str
    ip: str
    actor: Any = None
    size: int = 1
    losses: int = 0
    call: Any = None  # one at a time
    call_age: Stopwatch = field(default_factory=Stopwatch)
    unsent: list[Any] = field(default_factory=list)
    tasks: dict[Any, tuple[Row, str]] = field(default_factory=dict)


class ClusterPool:
    """Pool number `index` of `pools`, which divide the nodes among them. One thread may call it."""

    def __init__(self, settings: Reward, index: int, pools: int) -> None:
        self.connection = ExitStack()  # to Ray, if it is this pool's to close
        nodes = _choose(settings)
        self._settings = settings
        self._sources = read_sources(settings)
        self._share = math.ceil(pools / len(nodes))
        self._nodes = nodes[index % len(nodes) :: pools]
        self.seconds = 0.0
        sizes = [self._start(node) for node in self._nodes]
        for node, size in zip(self._nodes, sizes, strict=True):
            try:
                node.size = ray.get(size, timeout=IMPORT_SECONDS)
            except RayError as error:
                raise RunError(
                    f"reward.nodes: scoring can't start on {node.ip}. Every node needs megarl and "
                    f"the working directory.\n{error}"
                ) from None
        self.size = sum(node.size for node in self._nodes)

    def submit(self, key: Any, row: Row, response: str) -> None:
        node = min(self._nodes, key=lambda node: (len(node.tasks) + 1) / node.size)
        node.tasks[key] = row, response
        node.unsent.append(key)

    def ready(self, seconds: float = 0) -> dict[Any, Score]:
        calls = self._call()
        scores: dict[Any, Score] = {}
        if not calls:
            time.sleep(seconds)
            return scores
        ray.wait(list(calls), timeout=seconds)
        answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=0)
        for call, node in calls.items():
            if call in answered:
                scores |= self._take_answer(node)
            elif node.call_age.read() > _SILENT_SECONDS:
                self._replace(node, f"they gave no answer for {_SILENT_SECONDS:g} s")
        self._call()  # the caller may be away for a whole round of generation
        return scores

    def close(self) -> None:
        """The workers end with their actor."""
        for node in self._nodes:
            ray.kill(node.actor)
        self.connection.close()

    def _take_answer(self, node: _Node) -> dict[Any, Score]:
        try:
            scores: dict[Any, Score]
            scores, spent = ray.get(node.call)
        except RayError as error:
            self._replace(node, str(error))
            return {}
        node.call = None
        for key in scores:
            del node.tasks[key]
            node.losses = 0
        self.seconds += spent
        return scores

    def _call(self) -> dict[Any, _Node]:
        """Calls each node that has work and no call under way. Returns all calls under way."""
        for node in self._nodes:
            if node.tasks and node.call is None:
                tasks = {key: node.tasks[key] for key in node.unsent}
                node.unsent = []
                node.call = node.actor.exchange.remote(tasks)
                node.call_age = Stopwatch()
        return {node.call: node for node in self._nodes if node.call is not None}

    def _start(self, node: _Node) -> Any:
        """Starts an actor, elsewhere if its node is gone. It takes no CPU: ranks may hold all."""
        place = NodeAffinitySchedulingStrategy(node.id, soft=True)
        node.actor = ray.remote(num_cpus=0, scheduling_strategy=place)(_Actor).remote()
        return node.actor.start.remote(
            self._settings, self._share, self._sources, passed_variables(), os.getcwd()
        )

    def _replace(self, node: _Node, cause: str) -> None:
        node.call = None
        node.losses += 1
        if node.losses == MOST_LOSSES:
            raise RunError(
                f"the reward workers on {node.ip} were lost {MOST_LOSSES} times in a row without "
                f"a score. The last time: {cause}"
            )
        warn(f"the reward workers on {node.ip} were lost: {len(node.tasks)} reward(s) run again")
        ray.kill(node.actor)
        self._start(node)
        node.unsent = list(node.tasks)


def _choose(settings: Reward) -> list[_Node]:
    """The nodes with the most CPUs. A head that declares none is used only if all do."""

    def cpus(node: dict[str, Any]) -> float:
        return float(node["Resources"].get("CPU", 0))

    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (-cpus(node), node["NodeID"]))
    usable = [node for node in alive if cpus(node)] or alive
    nodes = [_Node(node["NodeID"], node["NodeManagerAddress"]) for node in usable]
    if isinstance(settings.nodes, int) and settings.nodes > len(nodes):
        raise InputError(
            f"reward.nodes is {settings.nodes}, and the Ray cluster has {len(nodes)} with CPUs. "
            "Lower it, or use `all`."
        )
    return nodes[: settings.nodes] if isinstance(settings.nodes, int) else nodes
