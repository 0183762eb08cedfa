"""`--ray`: the same ranks as under torchrun, placed on the Ray cluster that `connect` joined."""

import math
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.clock import awake_time
from megarl.cluster.launch import POLL_SECONDS, Codes, launcher_signals, supervise
from megarl.cluster.ray_actor import RankActor, Seat
from megarl.cluster.ray_place import (
    beside_replicas,
    check_folder,
    cluster_size,
    passed_variables,
    reserve,
    reserve_replicas,
    seat_variables,
)
from megarl.config.schema import Config, Rollout
from megarl.errors import InputError, RunError

KILL_SECONDS = 5


def ranks_on_cluster(config: Config, nproc: int | None) -> tuple[int, int]:
    """How many ranks train, and how many consecutive ones must share a node."""
    engines = config.rollout.gpus
    group = math.lcm(config.parallel.tp, 1 if engines else config.rollout.tp)
    kind, sizes = cluster_size()
    engines *= kind == "GPU"
    count = nproc or (max(sum(sizes) - engines, 1) if kind == "GPU" else 1)
    has = f"the Ray cluster has {sum(sizes)} {kind}(s), on {len(sizes)} node(s)"
    if count + engines > sum(sizes):
        more = f" and rollout.gpus={engines}" if engines else ""
        raise InputError(f"{has}: too few for {count} rank(s){more}. Add nodes, or lower --nproc.")
    left = beside_replicas(sizes, config.rollout) if engines else sizes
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
    """Runs `python ARGUMENTS` as `count` ranks, with `extra` variables."""
    kind, folder = cluster_size()[0], os.getcwd()
    split = engines and engines.gpus and kind == "GPU"
    try:
        with ExitStack() as stack:
            # Held only while the ranks are placed, so that whole replicas fit into what is left.
            with reserve_replicas(engines, True) if engines and split else nullcontext():
                placement = stack.enter_context(reserve(kind, count, group, "--nproc"))
            actors, seats = _seat(placement, kind, count, group, folder)
            shared = passed_variables() | dict(extra)
            shared["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
            ray.get(
                [
                    actor.start.remote(list(arguments), shared | seat_variables(seats, n), folder)
                    for n, actor in enumerate(actors)
                ]
            )
            ranks = _Ranks(actors, seats)
            return supervise(ranks.poll, ranks.send)
    except RayError as error:
        raise RunError(
            f"Ray could not start the ranks. Is megarl installed on every node?\n{error}"
        ) from None


def _seat(
    placement: Any, kind: str, count: int, group: int, folder: str
) -> tuple[list[Any], list[Seat]]:
    """In rank order: this node first, and on each node by GPU."""
    actor_class = ray.remote(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))(RankActor)
    places = (PlacementGroupSchedulingStrategy(placement, n // group) for n in range(count))
    heeded = [int(number) for number in launcher_signals()]
    actors = [actor_class.options(scheduling_strategy=place).remote(heeded) for place in places]
    seats: list[Seat] = ray.get([actor.seat.remote(folder) for actor in actors])
    check_folder(seats, folder)
    here = ray.get_runtime_context().get_node_id()
    keys = [(s.node != here, s.ip, s.node, len(s.gpu), s.gpu) for s in seats]
    order = sorted(range(count), key=keys.__getitem__)
    return [actors[n] for n in order], [seats[n] for n in order]


class _Ranks:
    """One open call to each actor, so that a silent node holds up no other."""

    def __init__(self, actors: Sequence[Any], seats: Sequence[Seat]) -> None:
        self.actors, self.seats = actors, seats
        self.codes: list[int | None] = [None] * len(actors)
        self.calls = {actor.poll.remote(): rank for rank, actor in enumerate(actors)}

    def poll(self) -> Codes:
        ready, _ = ray.wait(list(self.calls), num_returns=len(self.calls), timeout=POLL_SECONDS)
        for call in ready:
            rank = self.calls.pop(call)
            try:
                self.codes[rank], texts = ray.get(call)
            except RayError as error:
                lost = f"error: Ray lost rank {rank}, on {self.seats[rank].ip}. {error}\n"
                self.codes[rank], texts = 1, [b"", lost.encode()]
            for text, stream in zip(texts, (sys.stdout, sys.stderr), strict=True):
                stream.buffer.write(text)
                stream.flush()
            if self.codes[rank] is None:
                self.calls[self.actors[rank].poll.remote()] = rank
        return self.codes

    def send(self, number: int) -> None:
        for rank in self.calls.values():
            self.actors[rank].send.remote(int(number))
        deadline = awake_time() + KILL_SECONDS
        while number == signal.SIGKILL and self.calls and awake_time() < deadline:
            self.poll()  # for their last output, and to leave only once they are gone
