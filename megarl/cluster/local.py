"""This node, as its processes share it: ranks, cores, ports and loopback."""

import contextlib
import os
import random
import socket

from megarl.errors import RunError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
# Keeps apart the keys of jobs that meet, one after another, in one launcher's store.
STORE_PREFIX_VARIABLE = "_MEGARL_STORE_PREFIX"


def local_ranks() -> int:
    """How many ranks run on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_cores() -> int:
    """This rank's share of the node's cores."""
    return max(len(os.sched_getaffinity(0)) // local_ranks(), 1)


def free_port() -> str:
    """A free port for rank 0 to listen on.

    It lies below the kernel's own range, in which any new socket could take it first.
    """
    for port in random.SystemRandom().sample(range(20000, 32768), 200):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))  # as torch's store will; it never listens
            return str(port)
    raise RunError("No free port between 20000 and 32767. Close what holds them.")
