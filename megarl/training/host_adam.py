"""AdamW whose master weights and moments live on the host.

Either the state passes through the GPU in chunks, or the gradients come to the host. In both,
some chunks travel while another steps, and the GPU never holds more than those few.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.cluster.local import own_cores
from megarl.config.algorithm import Optimizer
from megarl.memory.footprint import ADAM_CHUNK, ADAM_SLOTS
from megarl.training.offload import Lane, host_buffer


class Shard(NamedTuple):
    """A flat range of a parameter, whose optimizer state this rank owns."""

    parameter: Tensor
    start: int
    weight: Tensor  # the model's own
    state: tuple[Tensor, ...]  # the master, then Adam's two moments once it has stepped


class _Chunk(NamedTuple):
    main: Tensor  # Megatron's shard, which gets the gradient
    span: slice
    weight: Tensor  # the model's own, on the GPU
    state: Tensor  # master, mean and mean square [3, length], on the host

    @property
    def gradient(self) -> Tensor:
        assert self.main.grad is not None
        return self.main.grad[self.span]


class HostAdam:
    @torch.no_grad()
    def __init__(self, shards: Sequence[Shard], settings: Optimizer, host_step: bool) -> None:
        """`shards` are Megatron's, with its main parameters as their masters."""
        self._settings, self._host_step = settings, host_step
        self._device, dtype = shards[0].weight.device, shards[0].weight.dtype
        gpu, count = self._device.type == "cuda", sum(len(shard.weight) for shard in shards)
        with _all_cores():
            self._buffer = host_buffer(12 * count, gpu and not host_step)
        self._chunks, free = [], self._buffer.view(torch.float32)
        self.shards: list[Shard] = []
        for parameter, first, weight, (main,) in shards:
            for start in range(0, len(weight), ADAM_CHUNK):
                part = weight.detach()[span := slice(start, start + ADAM_CHUNK)]
                state, free = free[: 3 * len(part)].view(3, -1), free[3 * len(part) :]
                state[0].copy_(part.float())
                self._chunks.append(_Chunk(main, span, part, state))
                self.shards.append(Shard(parameter, first + start, part, state.unbind()))
            if main.dtype != weight.dtype:  # only its shape is still needed
                main.untyped_storage().resize_(0)
        self._lanes = [Lane(self._device) for _ in range(ADAM_SLOTS)]
        self._longest = max(len(chunk.weight) for chunk in self._chunks)
        if host_step:
            slots = ADAM_SLOTS * self._longest
            self._staging = [host_buffer(slots * size, gpu) for size in (4, dtype.itemsize)]
            self._gradients = self._staging[0].view(torch.float32).view(ADAM_SLOTS, -1)
            self._weights = self._staging[1].view(dtype).view(ADAM_SLOTS, -1)

    def reset(self) -> None:
        for chunk in self._chunks:
            chunk.state[1:].zero_()

    @torch.no_grad()
    def step(self, lr: float, number: int) -> None:
        """`number` counts from 1."""
        if self._host_step:
            with _all_cores():
                self._step_on_host(lr, number)
        else:
            self._step_on_gpu(lr, number)

    def _step_on_gpu(self, lr: float, number: int) -> None:
        slots = torch.empty(ADAM_SLOTS, 3 * self._longest, device=self._device)
        steps = torch.full((), float(number), device=self._device)
        for i, chunk in enumerate(self._chunks):
            with self._lanes[i % ADAM_SLOTS].after_main():
                state = slots[i % ADAM_SLOTS, : chunk.state.numel()].view(3, -1)
                state.copy_(chunk.state, non_blocking=True)
                self._adamw(state, chunk.gradient, steps, lr)
                chunk.weight.copy_(state[0])
                chunk.state.copy_(state, non_blocking=True)
        self._wait()

    def _step_on_host(self, lr: float, number: int) -> None:
        def download(i: int) -> None:
            for chunk in self._chunks[i : i + 1]:
                with self._lanes[i % ADAM_SLOTS].after_main():
                    slot = self._gradients[i % ADAM_SLOTS, : len(chunk.weight)]
                    slot.copy_(chunk.gradient, non_blocking=True)

        for i in range(ADAM_SLOTS):
            download(i)
        steps = torch.tensor(float(number))
        for i, chunk in enumerate(self._chunks):
            slot, lane = (i % ADAM_SLOTS, slice(len(chunk.weight))), self._lanes[i % ADAM_SLOTS]
            lane.wait()
            self._adamw(chunk.state, self._gradients[slot], steps, lr)
            self._weights[slot].copy_(chunk.state[0])
            with lane.after_main():
                chunk.weight.copy_(self._weights[slot], non_blocking=True)
            download(i + ADAM_SLOTS)
        self._wait()

    def _wait(self) -> None:
        for lane in self._lanes:
            lane.wait()

    def _adamw(self, state: Tensor, gradient: Tensor, steps: Tensor, lr: float) -> None:
        s, (master, mean, square) = self._settings, state
        torch._fused_adamw_(
            [master], [gradient], [mean], [square], [], [steps], lr=lr, beta1=s.beta1,
            beta2=s.beta2, weight_decay=s.weight_decay, eps=s.eps, amsgrad=False, maximize=False,
        )  # fmt: skip


@contextmanager
def _all_cores() -> Iterator[None]:
    """torchrun gives each rank one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(own_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)
