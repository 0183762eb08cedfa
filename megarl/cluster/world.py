"""This rank's device, and the host-side messages that pass between all ranks."""

import os
import pickle
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from megarl.cluster.local import LOOPBACK, STORE_PREFIX_VARIABLE, local_ranks
from megarl.cluster.pulse import Pulse
from megarl.config.run import Run
from megarl.errors import InputError, RunError

T = TypeVar("T")
# How long a collective waits. In training the watch finds a stall, so none must ever time out.
UNWATCHED = timedelta(hours=1)
WATCHED = timedelta(days=24)  # the most that fits 31 bits of milliseconds

_CUDA_CONTEXT_BYTES = 530 * 2**20  # what a process takes of a card just by asking about it
_LOST_CONNECTION = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class World:
    """All ranks of a job, as one of them sees them. Every rank makes the same calls on it."""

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
        if self.size == 1:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = self.stack(np.array(len(data)))
        return _unpickled(self.join(data, sizes), sizes)

    def stack(self, array: NDArray[Any]) -> NDArray[Any]:
        """Every rank's array, on every rank, along a new first axis. All must have one shape.

        It is Bruck's all-gather, in log2(size) steps. gloo's own is a ring, with one for each rank.
        """
        own = array.flatten().view(np.uint8)
        blocks = np.empty((self.size, len(own)), np.uint8)  # from this rank's onwards
        blocks[0] = own
        known = 1
        while known < self.size:
            count = min(known, self.size - known)
            self._shift(blocks[:count], blocks[known : known + count], known)
            known += count
        first = self.size - self.rank  # the place of rank 0
        whole = np.concatenate([blocks[first:], blocks[:first]]).reshape(-1)
        return whole.view(array.dtype).reshape(self.size, *array.shape)

    def _shift(self, sent: NDArray[Any], received: NDArray[Any], distance: int) -> None:
        """Sends to the rank that is so far before this one, and receives from the one after."""
        before = (self.rank - distance) % self.size
        after = (self.rank + distance) % self.size
        receiving = self.host.recv([torch.from_numpy(received)], after, 0)
        sending = self.host.send([torch.from_numpy(sent)], before, 0)
        receiving.wait(self.timeout)  # or it would be the one that the group was made with
        sending.wait(self.timeout)

    def join(self, rows: NDArray[Any], counts: NDArray[Any] | None = None) -> NDArray[Any]:
        """Every rank's rows end to end, on every rank. `counts` are their numbers, if known.

        Unlike `gather`, it does no work in Python for each rank.
        """
        if counts is None:
            counts = self.stack(np.array(len(rows)))
        most = counts.max()
        if not most:
            return rows
        padded = np.zeros(most, rows.dtype)
        padded[: len(rows)] = rows
        whole = self.stack(padded).reshape(-1)
        if counts.min() == most:
            return whole
        return whole.compress((np.arange(most) < counts[:, None]).reshape(-1))

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if self.size == 1:
            return value
        values = [value]
        dist.broadcast_object_list(values, src=0, group=self.host)
        return values[0]

    def gather_to_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        outgoing: list[T | None] = [None] * self.size
        outgoing[0] = value
        received = self.exchange(outgoing)  # unlike gather_object, it pads no value
        return cast(list[T], received) if self.rank == 0 else []

    def from_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result, or raises its `InputError`."""
        result: T | InputError | None = None
        if self.rank == 0:
            try:
                result = action()
            except InputError as error:
                result = error
        result = self.broadcast(result)
        if isinstance(result, InputError):
            raise result
        return cast(T, result)

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Sends item r to rank r alone. Returns what each rank sent to this one. None is free."""
        if self.size == 1:
            return list(outgoing)
        filled = [rank for rank, item in enumerate(outgoing) if item is not None]
        distinct = {id(outgoing[rank]): outgoing[rank] for rank in filled}
        pickled = {identity: pickle.dumps(item) for identity, item in distinct.items()}
        pickles = [pickled[id(outgoing[rank])] for rank in filled]
        send_sizes = np.zeros(self.size, np.int64)
        send_sizes[filled] = [len(data) for data in pickles]
        receive_sizes = np.empty_like(send_sizes)
        ones = np.ones_like(send_sizes)
        self._all_to_all(receive_sizes, send_sizes, ones, ones)

        sent = np.frombuffer(bytearray().join(pickles), np.uint8)
        received = np.empty(receive_sizes.sum(), np.uint8)
        self._all_to_all(received, sent, receive_sizes, send_sizes)
        return _unpickled(received, receive_sizes)

    def _all_to_all(
        self,
        received: NDArray[Any],
        sent: NDArray[Any],
        receive_sizes: NDArray[Any],
        send_sizes: NDArray[Any],
    ) -> None:
        tensors = torch.from_numpy(received), torch.from_numpy(sent)
        dist.all_to_all_single(*tensors, receive_sizes.tolist(), send_sizes.tolist(), self.host)


def _unpickled(data: NDArray[np.uint8], sizes: NDArray[Any]) -> list[Any]:
    """The objects whose pickles lie end to end. One of no bytes is None."""
    objects: list[Any] = [None] * len(sizes)
    filled = np.flatnonzero(sizes)
    view = data.data
    bounds = pairwise([0, *sizes[filled].cumsum().tolist()])
    for place, (start, end) in zip(filled.tolist(), bounds, strict=True):
        objects[place] = pickle.loads(view[start:end])
    return objects


def local_device() -> torch.device:
    """This rank's GPU, or the CPU on a node without one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    needed = max(index + 1, local_ranks())
    visible = torch.cuda.device_count()
    if needed > visible:
        raise InputError(
            f"{needed} ranks on this node need as many GPUs, and it shows {visible}. "
            'Start fewer ranks, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
        )
    return torch.device("cuda", index)


@contextmanager
def join_world(watched: Run | None = None) -> Iterator[World]:
    """Joins the ranks that torchrun's variables describe, or makes a world of one.

    A job that a `Watch` will look after passes its run settings as `watched`.
    """
    timeout = WATCHED if watched else UNWATCHED
    device = local_device()
    if device.type == "cuda":
        backend = "nccl"
        torch.cuda.set_device(device)
        free, total = torch.cuda.mem_get_info()
        gpu_bytes = min(free + _CUDA_CONTEXT_BYTES, total)
    else:
        backend = "gloo"
        gpu_bytes = 0
        _use_batch_scheduling()

    if "WORLD_SIZE" in os.environ:
        settings = watched or Run()
        host = _meet(backend, timedelta(minutes=settings.start_minutes), timeout)
    else:
        host = _start_alone(backend, timeout)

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


def _use_batch_scheduling() -> None:
    """Keeps a gloo thread that wakes on busy cores from pre-empting the holder of its spin lock."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _start_alone(backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Makes a world of one rank, and returns its host group."""
    defaults = LOOPBACK | {"RANK": "0", "LOCAL_RANK": "0"}
    if not os.environ.get("VLLM_HOST_IP", "127.0.0.1").startswith("127."):
        # A replica on a cluster's node gets its weights from other nodes, over NCCL.
        del defaults["NCCL_SOCKET_IFNAME"]
    for name, value in defaults.items():
        os.environ.setdefault(name, value)  # vLLM reads these too
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return dist.new_group(backend="gloo", timeout=timeout)


def _meet(backend: str, patience: timedelta, timeout: timedelta) -> dist.ProcessGroup:
    """Connects to the other ranks, and returns the host group. Each gets `patience` to come."""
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
    # Public from torch 2.14, which warns of the private name.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for group in (host, dist.group.WORLD):
        set_timeout(timeout, group)
    return host


def lost_a_rank(error: BaseException) -> bool:
    """Whether an error comes of a broken connection to another rank."""
    if isinstance(error, dist.DistNetworkError):
        return True
    return isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)[:500]))
