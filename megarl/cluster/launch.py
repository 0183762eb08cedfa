"""`--nproc`: local ranks with torchrun's variables, whose exit status reaches the user."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from megarl.errors import InputError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def rank_count(nproc: int | None) -> int:
    """The ranks of this job, whether a launcher has started them or `nproc` is about to."""
    if "WORLD_SIZE" not in os.environ:
        return nproc or 1
    if nproc is not None:
        raise InputError("--nproc starts ranks itself. Under torchrun, leave it out.")
    return int(os.environ["WORLD_SIZE"])


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_cores() -> int:
    return max(len(os.sched_getaffinity(0)) // local_ranks(), 1)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def run_ranks(count: int, arguments: Sequence[str]) -> int:
    """Runs `python ARGUMENTS` as `count` ranks. The first to fail ends the rest."""
    threads = max(1, len(psutil.Process().cpu_affinity()) // count)
    shared = {**LOOPBACK, "OMP_NUM_THREADS": str(threads), **os.environ}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ranks = []
    try:
        for rank in map(str, range(count)):
            env = shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=env))
        while True:
            codes = [process.poll() for process in ranks]
            for index, code in enumerate(codes):
                if code and code < 0:
                    print(f"error: rank {index} died of signal {-code}.", file=sys.stderr)
                if code:
                    _wait(ranks, 2)  # for the others to print what they know
                    return max(code, 1)
            if None not in codes:
                return 0
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.terminate()
        _wait(ranks, 10)
        for process in ranks:
            process.kill()
            process.wait()
        signal.signal(signal.SIGTERM, previous)


def _wait(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
