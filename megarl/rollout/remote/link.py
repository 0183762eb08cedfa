"""The connection that carries weights from one trainer rank to the ranks of one replica.

Its communicator belongs to no process group, so a replica's death breaks nothing else. A replica
that restarts gets a new link. The names and shapes of each bucket go ahead of it, through a store
on trainer rank 0.

Experts take a second link, which joins all the ranks of one copy of them to the replica's ranks.
"""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.cluster.clock import awake_time
from megarl.cluster.layout import SYNC_CHANNELS
from megarl.cluster.ray_connect import variables
from megarl.cluster.world import WATCHED
from megarl.reshard.canvas import Canvas
from megarl.reshard.engine_cuts import Cut
from megarl.reshard.expert_exchange import RoundBuffers
from megarl.reshard.expert_plan import ExpertPlan

Bucket = dict[str, Tensor]
_POLL_SECONDS = 0.1
_ABORT_SECONDS = 10


class Address(NamedTuple):
    """Where the two ends of a link meet: a store, and a name within it."""

    host: str
    port: int
    name: str
    size: int  # the senders come first, and the replica's ranks follow
    carries: str = "buckets"

    def for_experts(self, plan: ExpertPlan) -> "Address":
        """The address of the same replica's second link."""
        return self._replace(size=plan.members, carries="experts")


class _Label(NamedTuple):
    """A tensor's line in a bucket's header."""

    name: str
    shape: Sequence[int]  # of the whole
    dtype: str
    part: tuple[int, int, int] | None  # that this rank gets: its dimension, start and length


class _Arrival(NamedTuple):
    label: _Label
    values: Tensor
    work: dist.Work


class Link:
    """One rank's end of the connection. Every call blocks until the other side makes its own."""

    def __init__(self, address: Address, rank: int, device: torch.device) -> None:
        client = dist.TCPStore(address.host, address.port, timeout=WATCHED)
        self._store = dist.PrefixStore(f"{address.name}/{address.carries}", client)
        self._rank = rank
        self._size = address.size
        self._device = device
        self._bucket_count = 0
        self._group: Any = None

    def connect(self) -> None:
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = WATCHED
            options.config.max_ctas = SYNC_CHANNELS
            # In this mode the group has no watchdog, which would end the process on an error.
            with variables({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
                self._group = dist.ProcessGroupNCCL(self._store, self._rank, self._size, options)
        else:
            self._group = dist.ProcessGroupGloo(self._store, self._rank, self._size, WATCHED)
        self.barrier()  # NCCL connects on its first use

    def send(self, bucket: Bucket, cuts: Mapping[str, Cut] | None = None) -> None:
        """Sends a bucket to the replica's ranks. An empty one ends the stream.

        Of a tensor in `cuts`, each rank gets only its part.
        """
        cuts = cuts or {}
        self._bucket_count += 1
        for rank in range(1, self._size):
            header = [_label(name, bucket[name], cuts.get(name), rank - 1) for name in bucket]
            self._store.set(self._header_key(rank), json.dumps(header))
        works = []
        for name, tensor in bucket.items():
            if name in cuts:
                self._scatter(tensor, cuts[name])
            else:
                works.append(self._group.broadcast([tensor]))
        for work in works:
            work.wait()

    def receive(self) -> Iterator[Bucket]:
        """Yields the buckets of one stream, with NaN around the part of a tensor that was cut."""
        canvas = Canvas(self._device)
        arrivals = self._begin_bucket()
        while arrivals:
            bucket = _assemble(arrivals, canvas)
            # Parts leave room for the next bucket to arrive while this one is loaded.
            overlaps = any(arrival.label.part for arrival in arrivals)
            arrivals.clear()
            if overlaps:
                arrivals = self._begin_bucket()
            yield bucket
            if not overlaps:
                arrivals = self._begin_bucket()

    def all_to_all(self, buffers: RoundBuffers) -> None:
        outgoing, incoming = buffers
        work = self._group.alltoall_base(
            incoming.flat, outgoing.flat, incoming.sizes, outgoing.sizes
        )
        work.wait()

    def barrier(self) -> None:
        token = torch.zeros(1, device=self._device)
        self._group.allreduce([token]).wait()
        token.item()  # makes the host wait for the GPU

    def abort(self) -> None:
        if self._group is not None:
            self._group.abort()

    def _header_key(self, rank: int) -> str:
        return f"bucket/{self._bucket_count}/{rank}"

    def _scatter(self, tensor: Tensor, cut: Cut) -> None:
        parts = [tensor.narrow(cut.dim, part.start, len(part)) for part in cut.parts]
        sizes = [part.numel() for part in parts]
        if cut.dim == 0 and sum(sizes) == tensor.numel():  # they lie end to end already
            flat = tensor.reshape(-1)
        else:
            flat = torch.stack(parts).view(-1)
        nothing = [0] * self._size
        self._group.alltoall_base(flat.new_empty(0), flat, nothing, [0, *sizes]).wait()

    def _begin_bucket(self) -> list[_Arrival]:
        """Waits for the next header, and starts to receive what it announces."""
        self._bucket_count += 1
        key = self._header_key(self._rank)
        labels = [_Label(*fields) for fields in json.loads(self._store.get(key))]
        self._store.delete_key(key)
        return [self._begin_tensor(label) for label in labels]

    def _begin_tensor(self, label: _Label) -> _Arrival:
        shape = list(label.shape)
        if label.part:
            dim, _, length = label.part
            shape[dim] = length
        values = torch.empty(shape, dtype=getattr(torch, label.dtype), device=self._device)
        if not label.part:
            return _Arrival(label, values, self._group.broadcast([values]))
        nothing = [0] * self._size
        sizes = [values.numel(), *nothing[1:]]
        work = self._group.alltoall_base(values.view(-1), values.new_empty(0), sizes, nothing)
        return _Arrival(label, values, work)


def _label(name: str, tensor: Tensor, cut: Cut | None, engine_rank: int) -> _Label:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if cut is None:
        return _Label(name, tensor.shape, dtype, None)
    part = cut.parts[engine_rank]
    return _Label(name, tensor.shape, dtype, (cut.dim, part.start, len(part)))


def _assemble(arrivals: list[_Arrival], canvas: Canvas) -> Bucket:
    """Waits for a bucket, and puts each part in its place."""
    for arrival in arrivals:
        arrival.work.wait()
    bucket = {label.name: values for label, values, _ in arrivals}
    shapes = {label.name: tuple(label.shape) for label, _, _ in arrivals if label.part}
    if shapes:
        bucket |= canvas.blank(shapes, bucket[next(iter(shapes))].dtype)
    for label, values, _ in arrivals:
        if label.part:
            bucket[label.name].narrow(*label.part).copy_(values)
    return bucket


class Sender:
    """The trainer's end of a link, which survives the loss of its replica.

    Each call runs on a thread that can be abandoned. Once `failure` is set, calls do nothing.
    """

    def __init__(
        self,
        address: Address,
        rank: int,
        device: torch.device,
        timeout_seconds: float,
        replica_is_dead: Callable[[], bool],
    ) -> None:
        self.name = address.name
        self.failure = ""
        self._device = device
        self._timeout_seconds = timeout_seconds
        self._replica_is_dead = replica_is_dead
        self._closed = False
        self._link = Link(address, rank, device)
        self.begin(Link.connect)
        self.finish()

    def begin(self, method: Callable[..., None], *arguments: object) -> None:
        """Starts a call of one of `Link`'s methods."""
        if self.failure:
            return
        stream = torch.cuda.current_stream() if self._device.type == "cuda" else None

        def run() -> None:
            try:
                if stream is not None:  # each thread has its own current device and stream
                    torch.cuda.set_device(self._device)
                    torch.cuda.set_stream(stream)
                method(self._link, *arguments)
            except Exception as error:
                if not self.failure:
                    self.failure = f"the weights didn't reach it: {error}"

        self._thread = threading.Thread(target=run, name="weights", daemon=True)
        self._deadline = awake_time() + self._timeout_seconds
        self._thread.start()

    def finish(self) -> None:
        """Waits until the call has ended, its time is up, or the replica has died."""
        while not self.failure and self._thread.is_alive():
            if awake_time() > self._deadline:
                self.failure = f"it took no weights for {self._timeout_seconds:g} s"
            self._thread.join(_POLL_SECONDS)
            if self._thread.is_alive() and self._replica_is_dead():
                self.failure = "it died while it took weights"
        if self.failure:
            self.close()

    def close(self) -> None:
        """Aborts the link, because a kernel that waits for a dead peer blocks this GPU for ever."""
        if self._closed:
            return
        self._closed = True
        aborting = threading.Thread(target=self._link.abort, daemon=True)
        aborting.start()
        aborting.join(_ABORT_SECONDS)
