"""Where replicas run: the Ray cluster, their GPUs in it, and their processes' variables."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil
import torch

from megarl.cluster.local import local_ranks
from megarl.cluster.ray_connect import attach
from megarl.config.schema import Rollout
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.cluster.ray_servers import Servers

_SERVER_ARGUMENTS = ["-m", "megarl.rollout.remote.server"]


def shares_gpu() -> bool:
    """Whether every replica runs on the trainer's GPU, which is for tests on one card."""
    return os.environ.get("MEGARL_SHARE_GPU") == "1"


def card_name(device: torch.device) -> str:
    """The UUID of a GPU, or "" for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def trainer_host() -> str:
    """Where replicas reach trainer rank 0."""
    host = "localhost"
    if "WORLD_SIZE" in os.environ:
        host = os.environ.get("MASTER_ADDR", "localhost")
    return "127.0.0.1" if host == "localhost" else host


def _is_loopback(ip: str) -> bool:
    return ip.startswith("127.")


def _is_this_node(ip: str) -> bool:
    interfaces = psutil.net_if_addrs().values()
    own_ips = {entry.address for entries in interfaces for entry in entries}
    return ip in own_ips or _is_loopback(ip)


@dataclass(frozen=True)
class Site:
    """The place that Ray has reserved for the replicas."""

    placement: Any  # Ray's placement group, with a bundle for each replica
    settings: Rollout
    gpu: bool
    trainer_variables: dict[str, str]  # those of its environment that the replicas get too

    def start(self, servers: "Servers", name: str, first_message: object) -> None:
        """Starts the server processes of one replica."""
        ip = servers.locations[0].ip
        if _is_loopback(trainer_host()) and not _is_this_node(ip):
            raise InputError(
                f"Ray placed a replica on {ip}, and the ranks on {socket.gethostname()} use "
                "loopback alone. Start them with --ray auto, or unset RAY_ADDRESS."
            )

        def variables(rank: int) -> dict[str, str]:
            return self.trainer_variables | self._device_variables(f"{name}.{rank}")

        servers.start(_SERVER_ARGUMENTS, variables, first_message)

    def _device_variables(self, name: str) -> dict[str, str]:
        """The variables for a rank that has no GPU of its own."""
        if not self.gpu:
            threads = len(os.sched_getaffinity(0)) // (local_ranks() + self.settings.gpus)
            return {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(max(threads, 1))}
        if not shares_gpu():
            return {}
        # NCCL refuses two ranks on one device of one host, so each claims a host of its own.
        return {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "NCCL_HOSTID": f"replica{name}",
            "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        }


@contextmanager
def open_site(settings: Rollout, device: torch.device) -> Iterator[Site]:
    """Joins the cluster in RAY_ADDRESS, or starts one on the GPUs after the local ranks'."""
    gpu = device.type == "cuda"
    first = local_ranks()
    needed = settings.gpus if gpu and not shares_gpu() else 0
    private_cluster = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
    if private_cluster and needed and first + needed > torch.cuda.device_count():
        raise InputError(
            f"{first} trainer rank(s) and rollout.gpus={needed} need {first + needed} GPUs, and "
            f"this node shows {torch.cuda.device_count()}. Lower --nproc or rollout.gpus, or use "
            "a cluster with --ray."
        )
    with attach(range(first, first + needed)):
        from megarl.cluster.ray_place import cluster_size, passed_variables, reserve_replicas

        resource, _ = cluster_size()
        reserves_gpus = (gpu or resource == "GPU") and not shares_gpu()
        with reserve_replicas(settings, reserves_gpus) as placement:
            yield Site(placement, settings, gpu, passed_variables())
