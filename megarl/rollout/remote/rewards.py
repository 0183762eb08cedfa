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
from megarl.errors import InputError, RunError
from megarl.monitor.console import warn
from megarl.rewards.pool import RewardPool, read_sources
from megarl.rewards.response import Task
from megarl.rewards.score import Score
from megarl.rewards.waiting import IMPORT_SECONDS, Stopwatch
from megarl.rewards.worker_process import Sources

MAX_LOSSES = 3  # of one node's actor in a row, with no score in between
_WAIT_SECONDS = 0.05  # that one call to an actor waits for a score
_SILENT_SECONDS = 120.0  # after which an actor that hasn't answered a call is replaced


class _Actor:
    """The Ray actor that holds one node's reward pool."""

    def start(
        self, settings: Reward, share: int, sources: Sources, variables: dict[str, str], folder: str
    ) -> int:
        """Starts the pool with the trainer's variables and folder. Returns its size."""
        os.environ.update(variables)
        os.chdir(folder)
        self.pool = RewardPool(settings, share, sources)
        self.seconds_reported = 0.0
        return self.pool.size

    def exchange(self, tasks: dict[Any, Task]) -> tuple[dict[Any, list[Score]], float]:
        """Takes new tasks. Returns new scores, and the workers' seconds since the last call."""
        for key, task in tasks.items():
            self.pool.submit(key, task)
        scores = self.pool.ready(_WAIT_SECONDS)
        seconds_before = self.seconds_reported
        self.seconds_reported = self.pool.seconds
        return scores, self.seconds_reported - seconds_before


@dataclass
class _Node:
    """A node's actor, and the tasks that it has yet to finish."""

    id: str
    ip: str
    actor: Any = None
    size: int = 1  # workers
    losses: int = 0  # of its actor, in a row
    call: Any = None  # one at a time
    call_age: Stopwatch = field(default_factory=Stopwatch)
    unsent: list[Any] = field(default_factory=list)
    tasks: dict[Any, Task] = field(default_factory=dict)


class ClusterPool:
    """A reward `Pool` whose workers run on other nodes. Only one thread may call it.

    It is number `index` of `pools` such pools, which divide the nodes among them.
    """

    def __init__(self, settings: Reward, index: int, pools: int) -> None:
        self.connection = ExitStack()  # to Ray, if it is this pool's to close
        nodes = _choose_nodes(settings)
        self._settings = settings
        self._sources = read_sources(settings)
        self._pools_per_node = math.ceil(pools / len(nodes))
        self._nodes = nodes[index % len(nodes) :: pools]
        self.seconds = 0.0
        starts = [self._start_actor(node) for node in self._nodes]
        for node, start in zip(self._nodes, starts, strict=True):
            try:
                node.size = ray.get(start, timeout=IMPORT_SECONDS)
            except RayError as error:
                raise RunError(
                    f"reward.nodes: scoring can't start on {node.ip}. Every node needs megarl and "
                    f"the working directory.\n{error}"
                ) from None
        self.size = sum(node.size for node in self._nodes)

    def submit(self, key: Any, task: Task) -> None:
        """Queues a task on the node that will then have the fewest for each worker."""
        node = min(self._nodes, key=lambda node: (len(node.tasks) + 1) / node.size)
        node.tasks[key] = task
        node.unsent.append(key)

    def ready(self, seconds: float = 0) -> dict[Any, list[Score]]:
        """Returns the new scores, waiting up to `seconds` for a node to answer."""
        calls = self._call_actors()
        scores: dict[Any, list[Score]] = {}
        if not calls:
            time.sleep(seconds)
            return scores
        ray.wait(list(calls), timeout=seconds)
        answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=0)
        for call, node in calls.items():
            if call in answered:
                scores |= self._take_answer(node)
            elif node.call_age.read() > _SILENT_SECONDS:
                self._replace_actor(node, f"they gave no answer for {_SILENT_SECONDS:g} s")
        self._call_actors()  # the caller may be away for a whole round of generation
        return scores

    def close(self) -> None:
        """Kills the actors, and their workers with them."""
        for node in self._nodes:
            ray.kill(node.actor)
        self.connection.close()

    def _take_answer(self, node: _Node) -> dict[Any, list[Score]]:
        try:
            scores: dict[Any, list[Score]]
            scores, spent = ray.get(node.call)
        except RayError as error:
            self._replace_actor(node, str(error))
            return {}
        node.call = None
        for key in scores:
            del node.tasks[key]
            node.losses = 0
        self.seconds += spent
        return scores

    def _call_actors(self) -> dict[Any, _Node]:
        """Calls each node that has work and no call under way. Returns all calls under way."""
        for node in self._nodes:
            if node.tasks and node.call is None:
                tasks = {key: node.tasks[key] for key in node.unsent}
                node.unsent = []
                node.call = node.actor.exchange.remote(tasks)
                node.call_age = Stopwatch()
        return {node.call: node for node in self._nodes if node.call is not None}

    def _start_actor(self, node: _Node) -> Any:
        """Starts an actor, elsewhere if its node is gone. It takes no CPU: ranks may hold all."""
        place = NodeAffinitySchedulingStrategy(node.id, soft=True)
        node.actor = ray.remote(num_cpus=0, scheduling_strategy=place)(_Actor).remote()
        settings = self._settings.divided(self._nodes.index(node), len(self._nodes))
        return node.actor.start.remote(
            settings, self._pools_per_node, self._sources, passed_variables(), os.getcwd()
        )

    def _replace_actor(self, node: _Node, cause: str) -> None:
        node.call = None
        node.losses += 1
        if node.losses == MAX_LOSSES:
            raise RunError(
                f"the reward workers on {node.ip} were lost {MAX_LOSSES} times in a row without "
                f"a score. The last time: {cause}"
            )
        warn(f"the reward workers on {node.ip} were lost: {len(node.tasks)} reward(s) run again")
        ray.kill(node.actor)
        self._start_actor(node)
        node.unsent = list(node.tasks)


def _choose_nodes(settings: Reward) -> list[_Node]:
    """The nodes with the most CPUs. A head that declares none is used only if all do."""

    def cpus(node: dict[str, Any]) -> float:
        return float(node["Resources"].get("CPU", 0))

    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (-cpus(node), node["NodeID"]))
    usable = [node for node in alive if cpus(node)] or alive
    nodes = [_Node(node["NodeID"], node["NodeManagerAddress"]) for node in usable]
    if not isinstance(settings.nodes, int):
        return nodes
    if settings.nodes > len(nodes):
        raise InputError(
            f"reward.nodes is {settings.nodes}, and the Ray cluster has {len(nodes)} with CPUs. "
            "Lower it, or use `all`."
        )
    return nodes[: settings.nodes]
