"""`--ray`: the same ranks as under torchrun, placed on the Ray cluster that `connect` joined."""

import math
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.clock import awake_time
from megarl.cluster.launch import POLL_SECONDS, Codes, launcher_signals, supervise
from megarl.cluster.ray_actor import Location, RankActor, RankOutput
from megarl.cluster.ray_place import (
    beside_replicas,
    check_folder,
    cluster_size,
    location_variables,
    passed_variables,
    reserve,
    reserve_replicas,
)
from megarl.config.schema import Config, Rollout
from megarl.errors import InputError, RunError

KILL_SECONDS = 5


def ranks_on_cluster(config: Config, nproc: int | None) -> tuple[int, int]:
    """How many ranks train, and how many consecutive ones must share a node."""
    rollout = config.rollout
    group = config.parallel.tp if rollout.gpus else math.lcm(config.parallel.tp, rollout.tp)
    kind, sizes = cluster_size()
    total = sum(sizes)
    if kind == "GPU":
        engine_gpus = rollout.gpus
        count = nproc or max(total - engine_gpus, 1)
    else:
        engine_gpus = 0  # replicas share the ranks' CPUs
        count = nproc or 1

    has = f"the Ray cluster has {total} {kind}(s), on {len(sizes)} node(s)"
    if count + engine_gpus > total:
        more = f" and rollout.gpus={engine_gpus}" if engine_gpus else ""
        raise InputError(f"{has}: too few for {count} rank(s){more}. Add nodes, or lower --nproc.")
    left = beside_replicas(sizes, rollout) if engine_gpus else sizes
    room = sum(size - size % group for size in left)
    if count > room and count % group == 0:  # the layout's own check explains a remainder
        raise InputError(
            f"{has}, as {' + '.join(map(str, sizes))}. Tensor parallelism keeps each {group} ranks "
            f"on one node, so {room} fit, not {count}. Lower parallel.tp, rollout.tp or --nproc."
        )
    return count, group


def run_on_ray(
    count: int,
    group: int,
    arguments: Sequence[str],
    extra: Mapping[str, str],
    engines: Rollout | None = None,
) -> int:
    """Runs `python ARGUMENTS` as `count` ranks with `extra` variables, and returns the status.

    Each `group` consecutive ranks share a node. Room is left for the replicas of `engines`.
    """
    kind, _ = cluster_size()
    folder = os.getcwd()
    try:
        with ExitStack() as stack:
            # Held only while the ranks are placed, so that whole replicas fit into what is left.
            with ExitStack() as replicas:
                if engines and engines.gpus and kind == "GPU":
                    replicas.enter_context(reserve_replicas(engines, gpus=True))
                placement = stack.enter_context(reserve(kind, count, group, "--nproc"))
            actors, locations = _start_actors(placement, kind, count, group, folder)

            shared = passed_variables() | dict(extra)
            shared["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
            calls = []
            for rank, actor in enumerate(actors):
                variables = shared | location_variables(locations, rank)
                calls.append(actor.start.remote(list(arguments), variables, folder))
            ray.get(calls)

            ranks = _Ranks(actors, locations)
            return supervise(ranks.poll, ranks.send_signal)
    except RayError as error:
        raise RunError(
            f"Ray could not start the ranks. Is megarl installed on every node?\n{error}"
        ) from None


def _start_actors(
    placement: Any, kind: str, count: int, group: int, folder: str
) -> tuple[list[Any], list[Location]]:
    """The actors and their locations in rank order: this node first, and on each node by GPU."""
    actor_class = ray.remote(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))(RankActor)
    heeded = [int(number) for number in launcher_signals()]
    actors = []
    for index in range(count):
        bundle = PlacementGroupSchedulingStrategy(placement, index // group)
        actors.append(actor_class.options(scheduling_strategy=bundle).remote(heeded))
    locations: list[Location] = ray.get([actor.locate.remote(folder) for actor in actors])
    check_folder(locations, folder)

    own_node = ray.get_runtime_context().get_node_id()

    def rank_order(index: int) -> tuple[bool, str, str, int, str]:
        where = locations[index]
        return where.node != own_node, where.ip, where.node, len(where.gpu), where.gpu  # 9 < 10

    order = sorted(range(count), key=rank_order)
    return [actors[index] for index in order], [locations[index] for index in order]


class _Ranks:
    """The running ranks. Each actor has one open call, so that a silent node holds up no other."""

    def __init__(self, actors: Sequence[Any], locations: Sequence[Location]) -> None:
        self._actors = actors
        self._locations = locations
        self._statuses: list[int | None] = [None] * len(actors)
        self._calls = {actor.poll.remote(): rank for rank, actor in enumerate(actors)}

    def poll(self) -> Codes:
        """Prints the ranks' new output, and returns the exit status of each, or None."""
        ready, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=POLL_SECONDS)
        for call in ready:
            rank = self._calls.pop(call)
            output = self._output(call, rank)
            self._statuses[rank] = output.status
            for text, stream in ((output.stdout, sys.stdout), (output.stderr, sys.stderr)):
                stream.buffer.write(text)
                stream.flush()
            if output.status is None:
                self._calls[self._actors[rank].poll.remote()] = rank
        return self._statuses

    def _output(self, call: Any, rank: int) -> RankOutput:
        try:
            return ray.get(call)
        except RayError as error:
            message = f"error: Ray lost rank {rank}, on {self._locations[rank].ip}. {error}\n"
            return RankOutput(status=1, stdout=b"", stderr=message.encode())

    def send_signal(self, number: int) -> None:
        for rank in self._calls.values():
            self._actors[rank].send_signal.remote(int(number))
        if number == signal.SIGKILL:
            deadline = awake_time() + KILL_SECONDS
            while self._calls and awake_time() < deadline:
                self.poll()  # for their last output, and to leave only once they are gone
