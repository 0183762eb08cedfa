"""Writing a rank's tensor files, streamed from the live tensors through a few small buffers."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.disk import FileRecord, io_threads, write_file
from megarl.checkpoint.manifest import Files
from megarl.checkpoint.models import Part
from megarl.checkpoint.tensors import StoredBox, as_bytes, box_header, tensor_key
from megarl.cluster.local import local_ranks
from megarl.memory.hardware import host_limit
from megarl.reshard.buckets import plan_buckets
from megarl.training.offload import Lane, host_buffer

# A file's size limit lies between these, and is chosen so that every thread has work.
_MIN_FILE_BYTES = 2**26
_MAX_FILE_BYTES = 2**30
_BUFFER_BYTES = BOX_ELEMENTS * torch.float32.itemsize

Stage = Callable[[Tensor], memoryview]  # copies a tensor to the host, until its next call


class Written(NamedTuple):
    """What one rank has written."""

    files: Files
    boxes: list[tuple[str, StoredBox]]  # each with the key of its tensor


class StagingBuffers:
    """Host buffers, one for each thread at work, kept from save to save.

    Nothing is allocated on the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lane = Lane(device)
        self._free: list[Tensor] = []

    @contextmanager
    def borrow(self) -> Iterator[Stage]:
        """Lends a buffer, as a function that copies a tensor into it and returns its bytes."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)  # a new thread is on the first card
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = host_buffer(_BUFFER_BYTES, on_gpu)

        def stage(tensor: Tensor) -> memoryview:
            staged = buffer[: tensor.nbytes]
            if tensor.is_cuda:
                staged.view(tensor.dtype).copy_(tensor)  # waits for the lane alone
            else:
                np.copyto(staged.numpy(), as_bytes(tensor))  # torch would start threads for it
            return as_bytes(staged)

        try:
            with self._lane.apart():
                yield stage
        finally:
            self._free.append(buffer)


class _PendingBox:
    """A box to write. It holds the live tensor, then perhaps a copy, and nothing once written."""

    def __init__(self, part: Part) -> None:
        self.key = tensor_key(part.role, part.kind, part.box.name)
        self.offsets = part.box.offsets
        self.sizes = part.box.sizes
        self.dtype = part.tensor.dtype
        self.bytes = part.tensor.nbytes
        self._content: Tensor | memoryview | None = part.tensor
        self._lock = threading.Lock()

    @property
    def is_live(self) -> bool:
        """Whether it still needs the model's own tensor."""
        return isinstance(self._content, Tensor)

    def take(self, stage: Stage) -> memoryview:
        """Its bytes, which it then lets go of."""
        with self._lock:
            content = self._content
            assert content is not None
            if isinstance(content, Tensor):
                content = stage(content)
            self._content = None  # only now: `settle` waits for what is still live
            return content

    def spill(self, stage: Stage, target: np.ndarray) -> None:
        """Replaces the live tensor by a copy in `target`."""
        with self._lock:
            tensor = self._content
            if isinstance(tensor, Tensor):
                np.copyto(target, stage(tensor) if tensor.is_cuda else as_bytes(tensor))
                self._content = target.data

    def drop(self) -> None:
        with self._lock:
            self._content = None


class Writer:
    """Writes this rank's share of one checkpoint, while training goes on.

    It reads the live tensors. If they must change before it is done, `settle` copies the rest.
    """

    def __init__(
        self, parts: list[Part], buffers: StagingBuffers, on_progress: Callable[[], None]
    ) -> None:
        self._pending = [_PendingBox(part) for part in parts]
        self._buffers = buffers
        self._on_progress = on_progress
        self._stored: list[tuple[str, StoredBox]] = []
        self._released = threading.Event()  # the live tensors may change
        self._failed = False

    def write(self, folder: Path, rank: int) -> Written:
        """Writes this rank's files into `folder`, several at once."""
        plan = self._plan_files(rank)
        paths = [folder / name for name in plan]
        with ThreadPoolExecutor(io_threads()) as pool:
            records = list(pool.map(self._write_file, paths, plan.values()))
        return Written(dict(zip(plan, records, strict=True)), sorted(self._stored))

    def _plan_files(self, rank: int) -> dict[str, list[_PendingBox]]:
        """The boxes of each file, by the file's name."""
        sizes = {str(index): box.bytes for index, box in enumerate(self._pending)}
        two_files_per_thread = sum(sizes.values()) // io_threads() // 2
        limit = min(max(two_files_per_thread, _MIN_FILE_BYTES), _MAX_FILE_BYTES)
        plan = {}
        for number, indices in enumerate(plan_buckets(sizes, limit)):
            plan[f"__{rank}_{number}.distcp"] = [self._pending[int(index)] for index in indices]
        return plan

    def _write_file(self, path: Path, boxes: list[_PendingBox]) -> FileRecord:
        try:
            with closing(self._blocks(path.name, boxes)) as blocks:
                return write_file(path, blocks)
        except Exception:
            self._failed = True  # the other threads needn't go on
            raise

    def _blocks(
        self, file_name: str, boxes: list[_PendingBox]
    ) -> Generator[bytes | memoryview, None, None]:
        """The content of a file. It records where each box lands."""
        position = 0
        with self._buffers.borrow() as stage:
            for box in boxes:
                if self._failed:
                    return
                header = box_header(box.sizes, box.dtype)
                yield header
                yield box.take(stage)
                position += len(header)
                stored = StoredBox(file_name, position, box.offsets, box.sizes)
                self._stored.append((box.key, stored))
                position += box.bytes
                self._on_progress()

    def release(self) -> None:
        """Lets go of the tensors, whether or not they were written."""
        for box in self._pending:
            box.drop()
        self._released.set()

    def settle(self) -> None:
        """Returns once the live tensors may change.

        It copies what is unwritten to the host's memory. If that is short, it waits for the disk.
        """
        if self._released.is_set():
            return
        # Last first, since the writing threads come from the front.
        live = [box for box in reversed(self._pending) if box.is_live]
        if sum(box.bytes for box in live) > _free_host_bytes() / 2:
            self._released.wait()
            return
        self._spill(live)
        self._released.set()

    def _spill(self, boxes: list[_PendingBox]) -> None:
        # One block gets huge pages and goes back to the system, which many small ones don't.
        bounds = np.cumsum([0, *(box.bytes for box in boxes)])
        targets = np.split(np.empty(bounds[-1], np.uint8), bounds[1:-1])
        threads = io_threads()

        def spill_share(thread: int) -> None:
            with self._buffers.borrow() as stage:
                for index in range(thread, len(boxes), threads):
                    boxes[index].spill(stage, targets[index])
                    self._on_progress()

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(spill_share, range(threads)))


def _free_host_bytes() -> int:
    """This rank's share of free memory, supposing that the node's other ranks use as much."""
    under_limit = host_limit() // local_ranks() - psutil.Process().memory_info().rss
    available = psutil.virtual_memory().available // local_ranks()
    return min(under_limit, available)
