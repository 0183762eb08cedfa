"""This rank's device, and the host-side messages that pass between all ranks."""

import os
import pickle
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from megarl.cluster.local import LOOPBACK, STORE_PREFIX_VARIABLE, local_ranks
from megarl.cluster.pulse import Pulse
from megarl.config.run import Run
from megarl.errors import InputError, RunError

T = TypeVar("T")
# How long a collective waits. In training the watch tells a stall, and none must ever time out:
# 24 days fit 31 bits of milliseconds.
UNWATCHED, WATCHED = timedelta(hours=1), timedelta(days=24)
BARE_CONTEXT = 530 * 2**20  # what a process takes of a card just by asking about it


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    host: dist.ProcessGroup  # gloo, over all ranks
    gpu_bytes: int = 0  # what other processes had left of this rank's card at the start
    timeout: timedelta = UNWATCHED
    pulse: Pulse = field(default_factory=Pulse)

    def barrier(self) -> None:
        dist.barrier(self.host)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.exchange([value] * self.size)

    def gather_to_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        outgoing: list[T | None] = [None] * self.size
        outgoing[0] = value
        received = self.exchange(outgoing)  # unlike gather_object, it pads no value
        return cast(list[T], received) if self.rank == 0 else []

    def from_first(self, action: Callable[[], T]) -> T:
        """Rank 0 runs it. Every rank gets its result, or its complaint of bad input."""
        result: T | InputError | None = None
        try:
            result = action() if self.rank == 0 else None
        except InputError as error:
            result = error
        if isinstance(result := self.gather(result)[0], InputError):
            raise result
        return cast(T, result)

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Sends item r to rank r alone. Returns what each rank sent to this one."""
        if self.size == 1:
            return list(outgoing)
        parts = [pickle.dumps(item) for item in outgoing]
        sent = torch.tensor([len(part) for part in parts])
        due = torch.empty_like(sent)
        dist.all_to_all_single(due, sent, group=self.host)
        data = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
        received = data.new_empty(int(due.sum()))
        dist.all_to_all_single(received, data, due.tolist(), sent.tolist(), group=self.host)
        return [pickle.loads(part.numpy().data) for part in received.split(due.tolist())]


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if (wanted := max(index + 1, local_ranks())) > count:
        raise InputError(
            f"{wanted} ranks on this node need as many GPUs, and it shows {count}. "
            'Start fewer ranks, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
        )
    return torch.device("cuda", index)


@contextmanager
def join_world(watched: Run | None = None) -> Iterator[World]:
    """Joins the ranks that torchrun's variables describe, or makes a world of one."""
    timeout = WATCHED if watched else UNWATCHED
    device = local_device()
    backend, gpu_bytes = "nccl" if device.type == "cuda" else "gloo", 0
    if device.type == "cuda":
        torch.cuda.set_device(device)
        free, total = torch.cuda.mem_get_info()
        gpu_bytes = min(free + BARE_CONTEXT, total)
    elif os.sched_getscheduler(0) == os.SCHED_OTHER:
        # On busy cores, a gloo thread that wakes would pre-empt the holder of its lock and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "WORLD_SIZE" in os.environ:
        host = _meet(backend, timedelta(minutes=(watched or Run()).start_minutes), timeout)
    else:
        for name, value in (LOOPBACK | {"RANK": "0", "LOCAL_RANK": "0"}).items():
            os.environ.setdefault(name, value)  # vLLM reads these too
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        host = dist.new_group(backend="gloo", timeout=timeout)
    try:
        yield World(dist.get_rank(), dist.get_world_size(), device, host, gpu_bytes, timeout)
    except RuntimeError as error:
        if not lost_a_rank(error):
            raise
        # A traceback from every rank would bury the one error that matters.
        raise RunError(f"rank {dist.get_rank()} lost another rank, whose error says why.") from None
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.barrier(host)
    dist.destroy_process_group()


def _meet(backend: str, patience: timedelta, timeout: timedelta) -> dist.ProcessGroup:
    """Returns the host's group. Until it is connected, no wait is longer than `patience`."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        store = dist.PrefixStore(os.environ.get(STORE_PREFIX_VARIABLE, "megarl"), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
        host = dist.new_group(backend="gloo", timeout=patience)
    except RuntimeError as error:
        where = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise RunError(
            f"rank {os.environ.get('RANK')} on {socket.gethostname()} can't reach the other ranks "
            f"through {where}: {str(error).splitlines()[0]}\nCheck that all nodes started, and "
            "name their network in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. Late ranks get "
            "run.start_minutes."
        ) from None
    for group in (host, dist.group.WORLD):
        dist.distributed_c10d._set_pg_timeout(timeout, group)
    return host


def lost_a_rank(error: BaseException) -> bool:
    signs = "Connection (closed|reset) by peer|Broken pipe|remote process exited"
    return isinstance(error, dist.DistNetworkError) or (
        isinstance(error, RuntimeError) and bool(re.search(signs, str(error)[:500]))
    )
