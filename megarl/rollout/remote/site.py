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

_SERVER = ["-m", "megarl.rollout.remote.server"]


def shares_gpu() -> bool:
    """For tests on one card: every replica runs on the trainer's."""
    return os.environ.get("MEGARL_SHARE_GPU") == "1"


def card_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def trainer_host() -> str:
    """Where replicas reach trainer rank 0."""
    host = os.environ.get("MASTER_ADDR", "localhost") if "WORLD_SIZE" in os.environ else "localhost"
    return "127.0.0.1" if host == "localhost" else host


@dataclass(frozen=True)
class Site:
    placement: Any  # a bundle for each replica
    settings: Rollout
    gpu: bool
    passed: dict[str, str]  # the trainer's variables

    def start(self, servers: "Servers", name: str, hello: object) -> None:
        own = {a.address for addresses in psutil.net_if_addrs().values() for a in addresses}
        ip = servers.seats[0].ip
        if trainer_host().startswith("127.") and not (ip in own or ip.startswith("127.")):
            raise InputError(
                f"Ray placed a replica on {ip}, and the ranks on {socket.gethostname()} use "
                "loopback alone. Start them with --ray auto, or unset RAY_ADDRESS."
            )
        servers.start(_SERVER, lambda rank: self.passed | self._variables(f"{name}.{rank}"), hello)

    def _variables(self, name: str) -> dict[str, str]:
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
    needed, first = settings.gpus * (gpu and not shares_gpu()), local_ranks()
    private = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
    if private and needed and first + needed > (count := torch.cuda.device_count()):
        raise InputError(
            f"{first} trainer rank(s) and rollout.gpus={needed} need {first + needed} GPUs, and "
            f"this node shows {count}. Lower --nproc or rollout.gpus, or use a cluster with --ray."
        )
    with attach(range(first, first + needed)):
        from megarl.cluster.ray_place import cluster_size, passed_variables, reserve_replicas

        has_gpus = cluster_size()[0] == "GPU"
        with reserve_replicas(settings, (gpu or has_gpus) and not shares_gpu()) as placement:
            yield Site(placement, settings, gpu, passed_variables())
