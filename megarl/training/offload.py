"""Weights that leave the GPU between the phases that need them."""

import mmap
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from megarl.errors import RunError


def host_buffer(size: int, pinned: bool) -> Tensor:
    """Zeroed bytes. torch's own pinned memory would round the size up to a power of two."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size > 2**24 and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # fewer pages to fault in and to pin
            memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    if pinned:
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(buffer.data_ptr(), len(buffer), 0)):
            raise RunError(
                f"CUDA can't pin {size / 2**30:.1f} GiB of host memory (error {code}). "
                "Offload less, or set memory.optimizer_step=host, whose state isn't pinned."
            )
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer


class Lane:
    """Work that runs beside the main stream's. Without a GPU it just runs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def after_main(self) -> AbstractContextManager[object]:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return self.apart()

    def apart(self) -> AbstractContextManager[object]:
        """For what the main stream is known to have finished with."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()


class Weights:
    """One model's. Their storage is resized and never rebound, because Megatron holds views."""

    def __init__(self, parameters: Iterable[Tensor], offloaded: bool, device: torch.device) -> None:
        found = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in parameters}
        self._storages = list(found.values()) if offloaded else []
        self._device, self._lane = device, Lane(device)
        sizes = [storage.nbytes() for storage in self._storages]
        self._buffer = host_buffer(sum(sizes), offloaded and device.type == "cuda")
        self._copies = self._buffer[: sum(sizes)].split(sizes)
        self._present, self._saved = True, False
        self._lock = threading.Lock()  # against `steady`, which any thread may call

    def prefetch(self) -> None:
        """Starts their way back."""
        if not self._present:
            for storage, copy in zip(self._storages, self._copies, strict=False):
                storage.resize_(len(copy))
            with self._lane.after_main():
                for own, copy in self._pairs():
                    own.copy_(copy, non_blocking=True)
            self._present = True

    def fetch(self, to_change: bool = False) -> None:
        self.prefetch()
        self._lane.wait()
        self._saved &= not to_change

    def save(self) -> None:
        """Starts the host's copy, if that is out of date. Meanwhile they may be read."""
        with self._lock:
            self._download()
            self._saved = True

    def park(self) -> None:
        self.save()
        self._lane.wait()
        for storage in self._storages:
            storage.resize_(0)
        self._present = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Brings them here for a moment."""
        parked = not self._present
        self.fetch(to_change=True)
        yield
        if parked:
            self.park()

    def steady(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each contiguous tensor, or its copy on the host if `park` would take it away.

        The copies hold until the weights next change.
        """
        copies = {id(s): copy for s, copy in zip(self._storages, self._copies, strict=False)}
        found = [copies.get(id(tensor.untyped_storage())) for tensor in tensors]
        if any(copy is not None for copy in found):
            with self._lock:
                self._download()  # and `_saved` stays: an update may be under way
            self._lane.wait()
        return [
            t if copy is None else copy.view(t.dtype)[t.storage_offset() :][: t.numel()]
            for t, copy in zip(tensors, found, strict=True)
        ]

    def _download(self) -> None:
        if not self._saved:
            with self._lane.after_main():
                for own, copy in self._pairs():
                    copy.copy_(own, non_blocking=True)

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        for storage, copy in zip(self._storages, self._copies, strict=False):
            yield torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage), copy
