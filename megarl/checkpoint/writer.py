"""A rank's tensor files, streamed from the live tensors through a few small buffers."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.folder import Files, io_threads, write_file
from megarl.checkpoint.models import Part
from megarl.checkpoint.tensors import Stored, as_bytes, header, tensor_key
from megarl.cluster.local import local_ranks
from megarl.memory.hardware import host_limit
from megarl.reshard.buckets import plan_buckets
from megarl.training.offload import Lane, host_buffer

FILE_BYTES = (2**26, 2**30)  # a file's limit lies between these, so that every thread has work
Copy = Callable[[Tensor], memoryview]


class Buffers:
    """One for each thread at work, kept from save to save. Nothing is allocated on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lane = device, Lane(device)
        self._free: list[Tensor] = []

    @contextmanager
    def borrow(self) -> Iterator[Copy]:
        """A function that copies a part's tensor. Its result is valid until its next call."""

        def copy(tensor: Tensor) -> memoryview:
            staged = buffer[: tensor.nbytes]
            if tensor.is_cuda:
                staged.view(tensor.dtype).copy_(tensor)  # waits for the lane alone
            else:
                np.copyto(staged.numpy(), as_bytes(tensor))  # torch would start threads for it
            return as_bytes(staged)

        if gpu := self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # a new thread is on the first card
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = host_buffer(4 * BOX_ELEMENTS, gpu)
        try:
            with self._lane.apart():
                yield copy
        finally:
            self._free.append(buffer)


class _Item:
    """Its content is the live tensor, then perhaps a copy on the host, and nothing once written."""

    def __init__(self, part: Part) -> None:
        self.key, self.box = tensor_key(part.role, part.kind, part.box.name), part.box
        self.dtype, self.bytes = part.tensor.dtype, part.tensor.nbytes
        self.content: Tensor | memoryview | None = part.tensor
        self._lock = threading.Lock()

    def take(self, copy: Copy) -> memoryview:
        with self._lock:
            assert self.content is not None
            taken = copy(self.content) if isinstance(self.content, Tensor) else self.content
            self.content = None  # only now: `settle` waits for what is still a tensor
            return taken

    def spill(self, copy: Copy, place: np.ndarray) -> None:
        with self._lock:
            if isinstance(live := self.content, Tensor):
                np.copyto(place, copy(live) if live.is_cuda else as_bytes(live))
                self.content = place.data

    def drop(self) -> None:
        with self._lock:
            self.content = None


class Writer:
    def __init__(self, parts: list[Part], buffers: Buffers, advance: Callable[[], None]) -> None:
        self._items, self._buffers, self._advance = [_Item(p) for p in parts], buffers, advance
        self._released, self._failed = threading.Event(), False

    def write(self, folder: Path, rank: int) -> tuple[Files, list[tuple[str, Stored]]]:
        sizes = {str(i): item.bytes for i, item in enumerate(self._items)}
        limit = min(max(sum(sizes.values()) // io_threads() // 2, FILE_BYTES[0]), FILE_BYTES[1])
        plan = {f"__{rank}_{n}.distcp": ids for n, ids in enumerate(plan_buckets(sizes, limit))}
        stored = []

        def blocks(name: str) -> Iterator[bytes | memoryview]:
            at = 0
            with self._buffers.borrow() as copy:
                for item in (self._items[int(i)] for i in plan[name] if not self._failed):
                    yield (opening := header(item.box.sizes, item.dtype))
                    yield item.take(copy)
                    at += len(opening)
                    stored.append((item.key, Stored(name, at, item.box.offsets, item.box.sizes)))
                    at += item.bytes
                    self._advance()

        def write_one(name: str) -> dict[str, int]:
            try:
                with closing(blocks(name)) as content:  # type: ignore[type-var]
                    return write_file(folder / name, content)
            except Exception:
                self._failed = True  # the other threads needn't go on
                raise

        with ThreadPoolExecutor(io_threads()) as pool:
            files = dict(zip(plan, pool.map(write_one, plan), strict=True))
        return files, sorted(stored)

    def release(self) -> None:
        """Written or not, the tensors are no longer needed."""
        for item in self._items:
            item.drop()
        self._released.set()

    def settle(self) -> None:
        """Returns once the live tensors may change."""
        if self._released.is_set():
            return
        # Last first, since the writers come from the front.
        live = [item for item in self._items[::-1] if isinstance(item.content, Tensor)]
        edges = np.cumsum([0, *(item.bytes for item in live)])
        if 2 * edges[-1] > _host_room():
            self._released.wait()
            return
        # One block gets huge pages and goes back to the system, which many small ones don't.
        places = np.split(np.empty(edges[-1], np.uint8), edges[1:-1])

        def spill(first: int) -> None:
            with self._buffers.borrow() as copy:
                for i in range(first, len(live), threads):
                    live[i].spill(copy, places[i])
                    self._advance()

        with ThreadPoolExecutor(threads := io_threads()) as pool:
            list(pool.map(spill, range(threads)))
        self._released.set()


def _host_room() -> int:
    """This rank's share of what is free, supposing that its neighbours use as much as it does."""
    by_limit = host_limit() // local_ranks() - psutil.Process().memory_info().rss
    return min(by_limit, psutil.virtual_memory().available // local_ranks())
