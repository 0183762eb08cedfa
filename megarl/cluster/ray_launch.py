"""`--ray`: the same ranks as under torchrun, placed on the Ray cluster that `connect` joined."""

import math
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.launch import POLL_SECONDS, Codes, rank_variables, supervise
from megarl.cluster.ray_actor import RankActor, Seat
from megarl.config.schema import Config
from megarl.errors import InputError, RunError

PLACE_SECONDS = 10  # enough for Ray to take back what a killed job held
KILL_SECONDS = 5
_PASSED = (
    *("MEGARL_", "HF_", "TRANSFORMERS_", "TOKENIZERS_", "WANDB_", "VLLM_", "XDG_CACHE_HOME"),
    *("NCCL_", "GLOO_", "UCX_", "FI_", "OMP_", "PYTHONPATH", "PYTHONHASHSEED"),
    *("TORCH", "PYTORCH_", "TRITON_", "NVTE_", "CUDA_", "CUBLAS_"),
)
_OF_ONE_NODE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "VLLM_HOST_IP")


def ranks_on_cluster(config: Config, nproc: int | None) -> tuple[int, int]:
    """How many ranks train, and how many consecutive ones must share a node."""
    engines = getattr(config.rollout, "gpus", 0)
    group = math.lcm(config.parallel.tp, 1 if engines else config.rollout.tp)
    kind, sizes = _nodes()
    engines *= kind == "GPU"
    count = nproc or (max(sum(sizes) - engines, 1) if kind == "GPU" else 1)
    has = f"the Ray cluster has {sum(sizes)} {kind}(s), on {len(sizes)} node(s)"
    if count + engines > sum(sizes):
        more = f" and rollout.gpus={engines}" if engines else ""
        raise InputError(f"{has}: too few for {count} rank(s){more}. Add nodes, or lower --nproc.")
    room = sum(size - size % group for size in sizes)
    if count > room and count % group == 0:  # the layout's own check explains a remainder
        raise InputError(
            f"{has}, as {' + '.join(map(str, sizes))}. Tensor parallelism keeps each {group} ranks "
            f"on one node, so {room} fit, not {count}. Lower parallel.tp, rollout.tp or --nproc."
        )
    return count, group


def _nodes() -> tuple[str, list[int]]:
    """What a rank takes one of, and how many each node has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    return kind, sorted((int(node[kind]) for node in nodes if node.get(kind)), reverse=True)


def run_on_ray(count: int, group: int, arguments: Sequence[str], extra: Mapping[str, str]) -> int:
    """Runs `python ARGUMENTS` as `count` ranks, with `extra` variables."""
    kind, folder = _nodes()[0], os.getcwd()
    placement = ray.util.placement_group([{kind: group}] * (count // group), strategy="PACK")
    try:
        if not placement.wait(PLACE_SECONDS):
            free = ray.available_resources().get(kind, 0)
            together = f", in groups of {group} on a node" * (group > 1)
            raise RunError(
                f"other jobs hold the Ray cluster: {free:g} {kind}(s) are free, and this one needs "
                f"{count}{together}. See `ray status`, or lower --nproc."
            )
        actors, seats = _seat(placement, kind, count, group, folder)
        passed = {k: v for k, v in os.environ.items() if k.startswith(_PASSED)}
        shared = {k: v for k, v in passed.items() if k not in _OF_ONE_NODE} | dict(extra)
        shared |= {"MASTER_ADDR": seats[0].ip, "MASTER_PORT": seats[0].free_port}
        shared |= {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "PYTHONUNBUFFERED": "1"}
        ray.get(
            [
                actor.start.remote(list(arguments), shared | _variables(seats, rank), folder)
                for rank, actor in enumerate(actors)
            ]
        )
        ranks = _Ranks(actors, seats)
        return supervise(ranks.poll, ranks.send)
    except RayError as error:
        raise RunError(
            f"Ray could not start the ranks. Is megarl installed on every node?\n{error}"
        ) from None
    finally:
        ray.util.remove_placement_group(placement)  # which ends its actors


def _seat(
    placement: Any, kind: str, count: int, group: int, folder: str
) -> tuple[list[Any], list[Seat]]:
    """In rank order: this node first, and on each node by GPU."""
    actor_class = ray.remote(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))(RankActor)
    places = (PlacementGroupSchedulingStrategy(placement, n // group) for n in range(count))
    actors = [actor_class.options(scheduling_strategy=place).remote() for place in places]
    seats: list[Seat] = ray.get([actor.seat.remote(folder) for actor in actors])
    if without := sorted({seat.ip for seat in seats if not seat.has_folder}):
        raise InputError(
            f"the working directory {folder} is missing on {', '.join(without)}. "
            "Run from a folder that all nodes share."
        )
    here = ray.get_runtime_context().get_node_id()
    keys = [(s.node != here, s.ip, s.node, len(s.gpu), s.gpu) for s in seats]
    order = sorted(range(count), key=keys.__getitem__)
    return [actors[n] for n in order], [seats[n] for n in order]


def _variables(seats: Sequence[Seat], rank: int) -> dict[str, str]:
    """Ray shows an actor its own GPU alone. NCCL needs to see those of the node's other ranks."""
    local = [n for n, seat in enumerate(seats) if seat.node == seats[rank].node]
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(seats[n].gpu for n in local if seats[n].gpu)}
    return gpus | rank_variables(rank, len(seats), local.index(rank), len(local))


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
        deadline = time.monotonic() + KILL_SECONDS
        while number == signal.SIGKILL and self.calls and time.monotonic() < deadline:
            self.poll()  # for their last output, and to leave only once they are gone
