"""Weights that leave the GPU between the phases that need them."""

import mmap
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from megarl.errors import RunError

_HUGE_PAGES_ABOVE = 2**24  # bytes


def host_buffer(size: int, pinned: bool) -> Tensor:
    """Zeroed bytes on the host. torch's own pinned memory would round up to a power of two."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size > _HUGE_PAGES_ABOVE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # fewer pages to fault in and to pin
            memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    if pinned:
        runtime = torch.cuda.cudart()
        code = int(runtime.cudaHostRegister(buffer.data_ptr(), len(buffer), 0))
        if code:
            raise RunError(
                f"CUDA can't pin {size / 2**30:.1f} GiB of host memory (error {code}). "
                "Offload less, or set memory.optimizer_step=host, whose state isn't pinned."
            )
        unpin = weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
        unpin.atexit = False
    return buffer


class Lane:
    """A CUDA stream for work beside the main stream's. Without a GPU the work runs at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def after_main(self) -> AbstractContextManager[object]:
        """A context whose work starts once the main stream has done what it has been given."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return self.apart()

    def apart(self) -> AbstractContextManager[object]:
        """A context whose work doesn't wait: for tensors that the main stream is done with."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()


class Weights:
    """One model's weights, which can be parked on the host and fetched again.

    Their storage is resized and never rebound, because Megatron holds views of it. Unless they
    are `offloaded`, they stay where they are.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        offloaded: bool,
        device: torch.device,
        constant: bool = False,
    ) -> None:
        """`constant` weights go to the host once, whatever their users mean to change."""
        self._constant = constant
        by_address = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in parameters}
        self._storages = list(by_address.values()) if offloaded else []
        self._device = device
        self._lane = Lane(device)
        sizes = [storage.nbytes() for storage in self._storages]
        self._buffer = host_buffer(sum(sizes), offloaded and device.type == "cuda")
        self._copies = self._buffer[: sum(sizes)].split(sizes)  # on the host, one for each storage
        self._on_device = True
        self._copies_are_current = False
        self._lock = threading.Lock()  # against `steady`, which any thread may call

    def prefetch(self) -> None:
        """Starts to bring parked weights back, and doesn't wait for them."""
        if self._on_device:
            return
        for storage, copy in zip(self._storages, self._copies, strict=False):
            storage.resize_(len(copy))
        with self._lane.after_main():
            for on_device, on_host in self._pairs():
                on_device.copy_(on_host, non_blocking=True)
        self._on_device = True

    def fetch(self, to_change: bool = False) -> None:
        """Brings the weights back and waits. `to_change` marks the host's copy as out of date."""
        self.prefetch()
        self._lane.wait()
        if to_change and not self._constant:
            self._copies_are_current = False

    def save(self) -> None:
        """Starts to update the host's copy. Meanwhile the weights may be read."""
        with self._lock:
            self._download()
            self._copies_are_current = True

    def park(self) -> None:
        """Moves the weights to the host, and frees their memory on the device."""
        self.save()
        self._lane.wait()
        for storage in self._storages:
            storage.resize_(0)
        self._on_device = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A context in which the weights may be changed. If they were parked, they are again."""
        was_parked = not self._on_device
        self.fetch(to_change=True)
        yield
        if was_parked:
            self.park()

    def steady(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each contiguous tensor, or its copy on the host if `park` would take it away.

        The copies hold until the weights next change.
        """
        by_storage = dict(zip(map(id, self._storages), self._copies, strict=False))
        copies = [by_storage.get(id(tensor.untyped_storage())) for tensor in tensors]
        if any(copy is not None for copy in copies):
            with self._lock:
                self._download()  # they aren't marked as current: an update may be under way
            self._lane.wait()
        return [
            tensor if copy is None else _view_in(copy, tensor)
            for tensor, copy in zip(tensors, copies, strict=True)
        ]

    def _download(self) -> None:
        if not self._copies_are_current:
            with self._lane.after_main():
                for on_device, on_host in self._pairs():
                    on_host.copy_(on_device, non_blocking=True)

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each storage as a tensor of bytes, with its copy on the host."""
        for storage, copy in zip(self._storages, self._copies, strict=False):
            yield torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage), copy


class BorrowedWeights(Weights):
    """Another model's weights. The borrower fetches them, but only the lender parks them."""

    def __init__(self, lender: Weights, device: torch.device) -> None:
        super().__init__([], offloaded=False, device=device)
        self._lender = lender

    def prefetch(self) -> None:
        self._lender.prefetch()

    def fetch(self, to_change: bool = False) -> None:
        self._lender.fetch()


def _view_in(copy: Tensor, tensor: Tensor) -> Tensor:
    """The tensor's elements, flat, in a copy of the bytes of its storage."""
    start = tensor.storage_offset()
    return copy.view(tensor.dtype)[start : start + tensor.numel()]
