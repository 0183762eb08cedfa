"""Room on a Ray cluster, and the variables of the processes that run there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray

from megarl.cluster.clock import awake_time
from megarl.cluster.launch import rank_variables
from megarl.cluster.ray_actor import Seat
from megarl.config.schema import Rollout
from megarl.errors import InputError, RunError

PLACE_SECONDS = 10  # enough for Ray to take back what a killed job held
_PASSED = (
    *("MEGARL_", "HF_", "TRANSFORMERS_", "TOKENIZERS_", "WANDB_", "VLLM_", "XDG_CACHE_HOME"),
    *("NCCL_", "GLOO_", "UCX_", "FI_", "OMP_", "PYTHONPATH", "PYTHONHASHSEED"),
    *("TORCH", "PYTORCH_", "TRITON_", "NVTE_", "CUDA_", "CUBLAS_"),
)
_OF_ONE_NODE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "VLLM_HOST_IP")


def cluster_size() -> tuple[str, list[int]]:
    """What a rank takes one of, and how many each node has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    return kind, sorted((int(node[kind]) for node in nodes if node.get(kind)), reverse=True)


def beside_replicas(sizes: Sequence[int], settings: Rollout) -> list[int]:
    """The GPUs that each node has left."""
    left, wanted = [], settings.gpus
    for size in sizes:
        taken = min(wanted, size - size % settings.tp)
        left.append(size - taken)
        wanted -= taken
    if wanted:
        together = f", with each {settings.tp} on one node" * (settings.tp > 1)
        raise InputError(
            f"the Ray cluster's nodes have {' + '.join(map(str, sizes)) or 'no'} GPU(s): too few "
            f"for rollout.gpus={settings.gpus}{together}. "
            "Add nodes, or lower rollout.gpus or rollout.tp."
        )
    return left


@contextmanager
def reserve(kind: str, count: int, group: int, setting: str) -> Iterator[Any]:
    """A placement group with `count` of `kind`, in bundles that each lie on one node."""
    strategy = "SPREAD" if kind == "memory" else "PACK"
    placement = ray.util.placement_group([{kind: group}] * (count // group), strategy=strategy)
    try:
        if not _is_placed(placement):
            free = ray.available_resources().get(kind, 0)
            together = f", in groups of {group} on a node" * (group > 1)
            raise RunError(
                f"other jobs hold the Ray cluster: {free:g} {kind}(s) are free, and this one needs "
                f"{count}{together}. See `ray status`, or lower {setting}."
            )
        yield placement
    finally:
        ray.util.remove_placement_group(placement)  # which ends its actors


def _is_placed(placement: Any) -> bool:
    deadline = awake_time() + PLACE_SECONDS
    while awake_time() < deadline:
        if placement.wait(1):
            return True
    return False


def reserve_replicas(settings: Rollout, gpus: bool) -> AbstractContextManager[Any]:
    """Without GPUs they share the ranks' CPUs. A byte of memory each keeps theirs together."""
    if gpus:
        kind, sizes = cluster_size()
        beside_replicas(sizes if kind == "GPU" else [], settings)
    return reserve("GPU" if gpus else "memory", settings.gpus, settings.tp, "rollout.gpus")


def passed_variables() -> dict[str, str]:
    passed = {k: v for k, v in os.environ.items() if k.startswith(_PASSED)}
    return {k: v for k, v in passed.items() if k not in _OF_ONE_NODE} | {"PYTHONUNBUFFERED": "1"}


def seat_variables(seats: Sequence[Seat], rank: int) -> dict[str, str]:
    """Ray shows an actor its own GPU alone. NCCL needs to see those of the node's other ranks."""
    local = [n for n, seat in enumerate(seats) if seat.node == seats[rank].node]
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(seats[n].gpu for n in local if seats[n].gpu)}
    meeting = {"MASTER_ADDR": seats[0].ip, "MASTER_PORT": seats[0].free_port}
    return gpus | meeting | rank_variables(rank, len(seats), local.index(rank), len(local))


def check_folder(seats: Sequence[Seat], folder: str) -> None:
    if without := sorted({seat.ip for seat in seats if not seat.has_folder}):
        raise InputError(
            f"the working directory {folder} is missing on {', '.join(without)}. "
            "Run from a folder that all nodes share."
        )
