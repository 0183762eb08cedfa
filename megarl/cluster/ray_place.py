"""Room on a Ray cluster, and the variables of the processes that run there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray

from megarl.cluster.clock import awake_time
from megarl.cluster.launch import rank_variables
from megarl.cluster.ray_actor import Location
from megarl.config.schema import Rollout
from megarl.errors import InputError, RunError

PLACE_SECONDS = 10  # enough for Ray to take back what a killed job held
# A variable that begins with one of these goes from the launcher to the ranks.
_PASSED_PREFIXES = (
    "MEGARL_", "HF_", "TRANSFORMERS_", "TOKENIZERS_", "WANDB_", "VLLM_", "XDG_CACHE_HOME",
    "NCCL_", "GLOO_", "UCX_", "FI_", "OMP_", "PYTHONPATH", "PYTHONHASHSEED",
    "TORCH", "PYTORCH_", "TRITON_", "NVTE_", "CUDA_", "CUBLAS_", "FLASHINFER_", "QUACK_",
)  # fmt: skip
_NODE_SPECIFIC = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "VLLM_HOST_IP")


def cluster_size() -> tuple[str, list[int]]:
    """The resource that a rank takes one of, GPU or CPU, and how many each node has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    sizes = [int(node[kind]) for node in nodes if node.get(kind)]
    return kind, sorted(sizes, reverse=True)


def beside_replicas(sizes: Sequence[int], settings: Rollout) -> list[int]:
    """The GPUs that each node has left, once the engines' replicas have theirs."""
    left = []
    wanted = settings.gpus
    for size in sizes:
        taken = min(wanted, size - size % settings.tp)
        left.append(size - taken)
        wanted -= taken
    if wanted:
        together = f", with each {settings.tp} on one node" if settings.tp > 1 else ""
        raise InputError(
            f"the Ray cluster's nodes have {' + '.join(map(str, sizes)) or 'no'} GPU(s): too few "
            f"for rollout.gpus={settings.gpus}{together}. "
            "Add nodes, or lower rollout.gpus or rollout.tp."
        )
    return left


@contextmanager
def reserve(kind: str, count: int, group: int, setting: str) -> Iterator[Any]:
    """A placement group with `count` of the resource `kind`, in bundles of `group` on one node.

    If the cluster has too few free, the error advises to lower `setting`.
    """
    strategy = "SPREAD" if kind == "memory" else "PACK"
    placement = ray.util.placement_group([{kind: group}] * (count // group), strategy=strategy)
    try:
        if not _is_placed(placement):
            free = ray.available_resources().get(kind, 0)
            together = f", in groups of {group} on a node" if group > 1 else ""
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
    """A placement group with a bundle for each replica of the engine."""
    if not gpus:
        # They share the ranks' CPUs. A byte of memory for each rank keeps a replica on one node.
        return reserve("memory", settings.gpus, settings.tp, "rollout.gpus")
    kind, sizes = cluster_size()
    beside_replicas(sizes if kind == "GPU" else [], settings)  # raises if they can never fit
    return reserve("GPU", settings.gpus, settings.tp, "rollout.gpus")


def passed_variables() -> dict[str, str]:
    """The variables of this process that processes on other nodes should have too."""
    passed = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_PREFIXES) and name not in _NODE_SPECIFIC
    }
    return passed | {"PYTHONUNBUFFERED": "1"}


def location_variables(locations: Sequence[Location], rank: int) -> dict[str, str]:
    """The variables that torchrun would give a rank, and the GPUs that it sees."""
    node = locations[rank].node
    node_ranks = [other for other, location in enumerate(locations) if location.node == node]
    # Ray shows an actor its own GPU alone. NCCL needs to see those of the node's other ranks.
    gpus = [locations[other].gpu for other in node_ranks]
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(filter(None, gpus)),
        "MASTER_ADDR": locations[0].ip,
        "MASTER_PORT": locations[0].free_port,
        **rank_variables(rank, len(locations), node_ranks.index(rank), len(node_ranks)),
    }


def check_folder(locations: Sequence[Location], folder: str) -> None:
    """Refuses nodes that lack the working directory."""
    lacking = sorted({location.ip for location in locations if not location.has_folder})
    if lacking:
        raise InputError(
            f"the working directory {folder} is missing on {', '.join(lacking)}. "
            "Run from a folder that all nodes share."
        )
