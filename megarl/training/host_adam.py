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

_FLOAT32_BYTES = 4
_STATE_BYTES = 3 * _FLOAT32_BYTES  # for a parameter: its master and Adam's two moments


class Shard(NamedTuple):
    """A flat range of a parameter, whose optimizer state this rank owns."""

    parameter: Tensor
    start: int
    weight: Tensor  # the model's own
    state: tuple[Tensor, ...]  # the master, then Adam's two moments once it has stepped


class _Chunk(NamedTuple):
    """The part of a shard that travels and steps at once."""

    main: Tensor  # Megatron's shard, which gets the gradient
    span: slice
    weight: Tensor  # the model's own, on the GPU
    state: Tensor  # master, mean and mean square [3, length], on the host

    @property
    def gradient(self) -> Tensor:
        assert self.main.grad is not None
        return self.main.grad[self.span]


class HostAdam:
    """The optimizer for one rank's shards. With `host_step` the CPU computes the step."""

    @torch.no_grad()
    def __init__(self, shards: Sequence[Shard], settings: Optimizer, host_step: bool) -> None:
        """`shards` are Megatron's, with its main parameters as their masters."""
        self._settings = settings
        self._host_step = host_step
        self._device = shards[0].weight.device
        on_gpu = self._device.type == "cuda"
        parameters = sum(len(shard.weight) for shard in shards)
        with _all_cores():
            self._buffer = host_buffer(_STATE_BYTES * parameters, on_gpu and not host_step)

        self._chunks: list[_Chunk] = []
        self.shards: list[Shard] = []  # one for each chunk
        self._move_masters_to_host(shards)
        self._lanes = [Lane(self._device) for _ in range(ADAM_SLOTS)]
        self._longest = max(len(chunk.weight) for chunk in self._chunks)

        if host_step:
            dtype = shards[0].weight.dtype
            staged = ADAM_SLOTS * self._longest
            # The buffers themselves are kept, because they stay pinned only while they live.
            self._gradient_buffer = host_buffer(staged * _FLOAT32_BYTES, on_gpu)
            self._weight_buffer = host_buffer(staged * dtype.itemsize, on_gpu)
            self._gradients = self._gradient_buffer.view(torch.float32).view(ADAM_SLOTS, -1)
            self._weights = self._weight_buffer.view(dtype).view(ADAM_SLOTS, -1)

    def _move_masters_to_host(self, shards: Sequence[Shard]) -> None:
        """Cuts the shards into chunks, and gives each its place in the host's buffer."""
        unused = self._buffer.view(torch.float32)
        for shard in shards:
            (main,) = shard.state
            for start in range(0, len(shard.weight), ADAM_CHUNK):
                span = slice(start, start + ADAM_CHUNK)
                weight = shard.weight.detach()[span]
                state = unused[: 3 * len(weight)].view(3, -1)
                unused = unused[state.numel() :]
                state[0].copy_(main[span])
                self._chunks.append(_Chunk(main, span, weight, state))
                self.shards.append(
                    Shard(shard.parameter, shard.start + start, weight, state.unbind())
                )
            if main.dtype != shard.weight.dtype:  # only its shape is still needed
                main.untyped_storage().resize_(0)

    def reset(self) -> None:
        """Zeroes Adam's moments."""
        for chunk in self._chunks:
            chunk.state[1:].zero_()

    @torch.no_grad()
    def step(self, lr: float, number: int) -> None:
        """Takes Adam's step with this `number`, counted from 1, and updates the weights."""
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
        for i in range(ADAM_SLOTS):
            self._download_gradient(i)
        steps = torch.tensor(float(number))
        for i, chunk in enumerate(self._chunks):
            slot = i % ADAM_SLOTS
            lane = self._lanes[slot]
            gradient = self._gradients[slot, : len(chunk.weight)]
            weight = self._weights[slot, : len(chunk.weight)]
            lane.wait()
            self._adamw(chunk.state, gradient, steps, lr)
            weight.copy_(chunk.state[0])
            with lane.after_main():
                chunk.weight.copy_(weight, non_blocking=True)
            self._download_gradient(i + ADAM_SLOTS)
        self._wait()

    def _download_gradient(self, index: int) -> None:
        """Starts to copy that chunk's gradient to its slot on the host, if the chunk exists."""
        if index >= len(self._chunks):
            return
        chunk = self._chunks[index]
        slot = index % ADAM_SLOTS
        with self._lanes[slot].after_main():
            self._gradients[slot, : len(chunk.weight)].copy_(chunk.gradient, non_blocking=True)

    def _wait(self) -> None:
        for lane in self._lanes:
            lane.wait()

    def _adamw(self, state: Tensor, gradient: Tensor, steps: Tensor, lr: float) -> None:
        master, mean, square = state
        torch._fused_adamw_(
            [master],
            [gradient],
            [mean],
            [square],
            [],
            [steps],
            lr=lr,
            beta1=self._settings.beta1,
            beta2=self._settings.beta2,
            weight_decay=self._settings.weight_decay,
            eps=self._settings.eps,
            amsgrad=False,
            maximize=False,
        )


@contextmanager
def _all_cores() -> Iterator[None]:
    """Lets torch use all of this rank's cores. torchrun gives each rank only one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(own_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)
