"""The weights' way from one trainer rank to the ranks of one replica, in one of its lives.

The communicator belongs to no process group, so a replica's death breaks nothing else. The names
and shapes of each bucket go ahead of it, through a store of trainer rank 0's.
"""

import json
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.cluster.clock import awake_time
from megarl.cluster.ray_connect import variables
from megarl.cluster.world import WATCHED

Bucket = dict[str, Tensor]
_LOOK_SECONDS = 0.1
_ABORT_SECONDS = 10


class Address(NamedTuple):
    host: str
    port: int
    name: str
    size: int  # the sender, and then the replica's ranks


class Link:
    """Every call blocks until the other side makes its own."""

    def __init__(self, address: Address, rank: int, device: torch.device) -> None:
        client = dist.TCPStore(address.host, address.port, timeout=WATCHED)
        self._store = dist.PrefixStore(address.name, client)
        self._rank, self._size, self._device, self._count = rank, address.size, device, 0
        self._group: Any = None

    def connect(self) -> None:
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = WATCHED
            # In this mode the group has no watchdog, which would end the process on an error.
            with variables({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
                self._group = dist.ProcessGroupNCCL(self._store, self._rank, self._size, options)
        else:
            self._group = dist.ProcessGroupGloo(self._store, self._rank, self._size, WATCHED)
        self.meet()  # NCCL connects on its first use

    def send(self, bucket: Bucket) -> None:
        """An empty bucket is the end."""
        header = [(name, t.shape, str(t.dtype).split(".")[1]) for name, t in bucket.items()]
        self._count += 1
        for rank in range(1, self._size):
            self._store.set(f"bucket/{self._count}/{rank}", json.dumps(header))
        self._broadcast(bucket)

    def receive(self) -> Iterator[Bucket]:
        while True:
            self._count += 1
            header = json.loads(self._store.get(key := f"bucket/{self._count}/{self._rank}"))
            self._store.delete_key(key)
            if not header:
                return
            bucket = {
                name: torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
                for name, shape, dtype in header
            }
            self._broadcast(bucket)
            yield bucket

    def meet(self) -> None:
        self._group.allreduce([token := torch.zeros(1, device=self._device)]).wait()
        token.item()

    def abort(self) -> None:
        if self._group is not None:
            self._group.abort()

    def _broadcast(self, bucket: Bucket) -> None:
        for work in [self._group.broadcast([tensor]) for tensor in bucket.values()]:
            work.wait()


class Sender:
    """The trainer's end. Each call runs on a thread, which is given up if the replica is lost."""

    def __init__(
        self, address: Address, device: torch.device, patience: float, lost: Callable[[], bool]
    ) -> None:
        self.name, self.failure = address.name, ""
        self._device, self._patience, self._lost = device, patience, lost
        self._link = Link(address, 0, device)
        self.begin(Link.connect)
        self.finish()

    def begin(self, call: Callable[..., None], *arguments: object) -> None:
        stream = torch.cuda.current_stream() if self._device.type == "cuda" else None

        def run() -> None:
            try:
                if stream is not None:  # both are settings of a thread
                    torch.cuda.set_device(self._device)
                    torch.cuda.set_stream(stream)
                call(self._link, *arguments)
            except Exception as error:
                self.failure = self.failure or f"the weights didn't reach it: {error}"

        if not self.failure:
            self._thread = threading.Thread(target=run, name="weights", daemon=True)
            self._deadline = awake_time() + self._patience
            self._thread.start()

    def finish(self) -> None:
        while not self.failure and self._thread.is_alive():
            if awake_time() > self._deadline:
                self.failure = f"it took no weights for {self._patience:g} s"
            self._thread.join(_LOOK_SECONDS)
            if self._thread.is_alive() and self._lost():
                self.failure = "it died while it took weights"
        if self.failure:
            self.close()

    def close(self) -> None:
        """A kernel that waits for a dead peer would block this GPU for ever."""
        if self._deadline:
            self._deadline = 0
            (aborting := threading.Thread(target=self._link.abort, daemon=True)).start()
            aborting.join(_ABORT_SECONDS)
