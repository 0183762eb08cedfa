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
from megarl.rewards.pool import RewardPool
from megarl.rewards.scorer import Score

MOST_LOSSES = 3  # of one node's actor in a row, with no score in between
_WAIT_SECONDS = 0.05


class _Actor:
    def start(self, settings: Reward, share: int, variables: dict[str, str], folder: str) -> int:
        os.environ.update(variables)
        os.chdir(folder)
        self.pool, self.counted = RewardPool(settings, share), 0.0
        return self.pool.size

    def exchange(self, tasks: dict[Any, tuple[Row, str]]) -> tuple[dict[Any, Score], float]:
        """The new scores, and the workers' time since the last call."""
        for key, task in tasks.items():
            self.pool.submit(key, *task)
        scores = self.pool.ready(_WAIT_SECONDS)
        before, self.counted = self.counted, self.pool.seconds
        return scores, self.counted - before


@dataclass
class _Node:
    id: str
    ip: str
    actor: Any = None
    size: int = 1
    losses: int = 0
    call: Any = None  # one at a time
    unsent: list[Any] = field(default_factory=list)
    tasks: dict[Any, tuple[Row, str]] = field(default_factory=dict)


class ClusterPool:
    """For one thread. It is number `index` of `pools`, which divide the nodes among them."""

    def __init__(self, settings: Reward, index: int, pools: int) -> None:
        self.connection = ExitStack()  # to Ray, if it is this pool's to close
        nodes = _choose(settings)
        self._settings, self._share = settings, math.ceil(pools / len(nodes))
        self._nodes, self.seconds = nodes[index % len(nodes) :: pools], 0.0
        for node, size in [(node, self._start(node)) for node in self._nodes]:
            try:
                node.size = ray.get(size)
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
        calls, scores = self._call(), dict[Any, Score]()
        if not calls:
            time.sleep(seconds)
            return scores
        ray.wait(list(calls), timeout=seconds)
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            (node := calls[call]).call = None
            try:
                new, spent = ray.get(call)
            except RayError as error:
                self._replace(node, error)
                continue
            for key in new:
                del node.tasks[key]
                node.losses = 0
            scores, self.seconds = scores | new, self.seconds + spent
        self._call()  # the caller may be away for a whole round of generation
        return scores

    def close(self) -> None:
        """The workers end with their actor."""
        for node in self._nodes:
            ray.kill(node.actor)
        self.connection.close()

    def _call(self) -> dict[Any, _Node]:
        for node in self._nodes:
            if node.tasks and node.call is None:
                tasks, node.unsent = {key: node.tasks[key] for key in node.unsent}, []
                node.call = node.actor.exchange.remote(tasks)
        return {node.call: node for node in self._nodes if node.call is not None}

    def _start(self, node: _Node) -> Any:
        """It reserves no CPU, as ranks may hold them all. If the node is gone, any other does."""
        place = NodeAffinitySchedulingStrategy(node.id, soft=True)
        node.actor = ray.remote(num_cpus=0, scheduling_strategy=place)(_Actor).remote()
        return node.actor.start.remote(self._settings, self._share, passed_variables(), os.getcwd())

    def _replace(self, node: _Node, error: Exception) -> None:
        node.losses += 1
        if node.losses == MOST_LOSSES:
            raise RunError(
                f"the reward workers on {node.ip} were lost {MOST_LOSSES} times in a row without "
                f"a score. The last time: {error}"
            )
        warn(f"the reward workers on {node.ip} were lost: {len(node.tasks)} reward(s) run again")
        ray.kill(node.actor)
        self._start(node)
        node.unsent = list(node.tasks)


def _choose(settings: Reward) -> list[_Node]:
    """Those with the most CPUs. A head that declares none is left alone, if there are others."""
    alive = [(n["Resources"].get("CPU", 0), n) for n in ray.nodes() if n["Alive"]]
    alive.sort(key=lambda pair: (-pair[0], pair[1]["NodeID"]))
    nodes = [
        _Node(n["NodeID"], n["NodeManagerAddress"]) for cpus, n in alive if cpus or not alive[0][0]
    ]
    if isinstance(settings.nodes, int) and settings.nodes > len(nodes):
        raise InputError(
            f"reward.nodes is {settings.nodes}, and the Ray cluster has {len(nodes)} with CPUs. "
            "Lower it, or use `all`."
        )
    return nodes[: settings.nodes] if isinstance(settings.nodes, int) else nodes
