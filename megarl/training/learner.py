"""A model that learns: Megatron's DDP and distributed optimizer around a Network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megarl.config.algorithm import Optimizer
from megarl.config.memory import Memory
from megarl.errors import DivergedError
from megarl.models.entry import Entry
from megarl.monitor.pace import WorkClock
from megarl.monitor.progress import Advance, silent
from megarl.training.batch import Batch, Update
from megarl.training.host_adam import HostAdam, Shard
from megarl.training.network import Network
from megarl.training.recovery import Recovery

_MOMENTS = ("exp_avg", "exp_avg_sq")  # in the Adams of torch, Apex and Transformer Engine


class Guards(NamedTuple):
    """What protects the trained state."""

    before_step: Callable[[], None] = lambda: None  # called before masters or moments change
    max_skipped: int = 3  # so many non-finite gradients in a row end the run


class Learner(ABC):
    """A network with its optimizer. A subclass supplies the loss."""

    role: str  # begins its tags

    def __init__(
        self,
        network: Network,
        settings: Optimizer,
        memory: Memory | None = None,
        guards: Guards | None = None,
    ) -> None:
        memory = memory or Memory()
        self.network = network
        self.settings = settings
        self.recovery = Recovery(network)
        self.clock = WorkClock()
        self.adam_steps = 0
        self.skipped = 0  # updates in a row
        self._guards = guards or Guards()
        self._keeps_gradients = "gradients" not in memory.offloaded
        self.replicas = _wrap_in_ddp(network)
        network.load()
        self._free_gradients()  # which leaves room for the master weights, even if they can't stay
        self._optimizer = _build_optimizer(self.replicas, settings, network.dtype)
        # One optimizer for the dense parameters, and one for any experts.
        distributed = self._optimizer.chained_optimizers
        self._adams = [each.optimizer for each in distributed]
        self._shards = [shard for each in distributed for shard in _owned_shards(each)]
        _unround_masters(self._shards, network)
        self._frozen = _frozen_shards(network)
        self._host_adam = None
        if "optimizer" in memory.offloaded:
            self._host_adam = HostAdam(self._shards, settings, memory.optimizer_step == "host")
        self.weights = network.place_weights(self.role in memory.offloaded)
        network.wait()

    def describe(self) -> str:
        """Names the implementation of Adam that is in use, for the start-up log."""
        if self._host_adam:
            return "torch's fused AdamW, with its state on the host"
        library = type(self._adams[0]).__module__.partition(".")[0]
        if library == "torch":
            text = "torch's fused AdamW (neither Transformer Engine nor Apex in use)"
        else:
            text = f"{library}'s FusedAdam"
        if hasattr(layers.fused_weight_gradient_mlp_cuda, "__file__"):
            text += ", Apex's gradient accumulation"
        return text

    def update(self, update: Update, lr: float, advance: Advance = silent) -> dict[str, float]:
        """Takes one optimizer step, unless the gradient isn't finite, and returns its metrics.

        The norm is the same on all ranks, so all of them skip an update or none does.
        """
        role = self.role
        metrics = self.compute_gradients(update, advance)
        norm = self.gradient_norm()
        if math.isfinite(norm):
            self._step(norm, lr)
            self.skipped = 0
            metrics |= {f"{role}/grad_norm": norm, f"{role}/lr": lr}
        else:
            self.skipped += 1
            metrics = {}
        if not self._keeps_gradients:
            self._free_gradients()
        if self.skipped and self.skipped >= self._guards.max_skipped:
            raise DivergedError(
                f"The {role}'s gradient norm is {norm}, and has not been finite for {self.skipped} "
                "update(s) in a row. Check the rewards' scale, or lower its learning rate."
            )
        return metrics | {f"{role}/skipped_updates": float(self.skipped > 0)}

    def _step(self, norm: float, lr: float) -> None:
        max_norm = self.settings.grad_clip
        if max_norm:
            masters = [
                master for group in self._optimizer.param_groups for master in group["params"]
            ]
            clip_grad_by_total_norm_fp32(masters, max_norm, norm)
        self._guards.before_step()
        self.adam_steps += 1
        if self._host_adam:
            self._host_adam.step(lr, self.adam_steps)
            for replica in self.replicas:
                replica.start_param_sync()
        else:
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step_with_ready_grads()
        self.network.wait()  # a checkpoint reads the state on a stream of its own

    def shards(self) -> list[Shard]:
        """The optimizer's state on this rank, not a copy. Before a step it has no moments.

        A float32 model's masters may be its weights, which may be parked.
        """
        if self._host_adam:
            kinds = 1 + len(_MOMENTS) if self.adam_steps else 1
            return [shard._replace(state=shard.state[:kinds]) for shard in self._host_adam.shards]
        if not self.adam_steps:
            return list(self._shards)
        state = {master: moments for adam in self._adams for master, moments in adam.state.items()}
        shards = []
        for shard in self._shards:
            (master,) = shard.state
            moments = [state[master][name] for name in _MOMENTS]
            shards.append(shard._replace(state=(master, *moments)))
        return shards

    def frozen_shards(self) -> list[Shard]:
        """The parameters that don't learn, whole, as `shards` would give them. Moments are 0."""
        if not self.adam_steps or not self._frozen:
            return list(self._frozen)
        zeros = torch.zeros(max(len(shard.weight) for shard in self._frozen))
        shards = []
        for shard in self._frozen:
            moments = [zeros[: len(shard.weight)] for _ in _MOMENTS]
            shards.append(shard._replace(state=(*shard.state, *moments)))
        return shards

    @contextmanager
    def restoring(self, adam_steps: int) -> Iterator[list[Shard]]:
        """Yields the shards for the caller to fill in, then sets the weights to the masters."""
        self._clear_moments()
        self.adam_steps = adam_steps
        with self.weights.changing(), torch.no_grad():
            if adam_steps and not self._host_adam:
                for adam in self._adams:
                    self._create_moments(adam)
            shards = self.shards() + self._frozen
            yield shards
            for shard in shards:
                shard.weight.detach().copy_(shard.state[0])
            for replica in self.replicas:
                replica.start_param_sync()
            self.network.wait()

    def _create_moments(self, adam: torch.optim.Optimizer) -> None:
        """Gives Adam the state that it would create at its first step, with our count of steps."""
        counts_by_parameter = isinstance(adam, torch.optim.AdamW)
        for group in adam.param_groups:
            for master in group["params"]:
                adam.state[master] = {name: torch.zeros_like(master) for name in _MOMENTS}
                if counts_by_parameter:  # never one tensor for all
                    adam.state[master]["step"] = master.new_full((), self.adam_steps)
            if not counts_by_parameter:
                group["step"] = self.adam_steps

    def gradient_norm(self) -> float:
        """The gradient's norm over all ranks. It also hands the gradients to the optimizer."""
        self._optimizer.prepare_grads()
        return self._optimizer.get_grad_norm()

    def gradient_shards(self) -> list[tuple[Entry, Tensor]]:
        """Each trained parameter's gradient, collected from the ranks that own its parts."""
        for buffer in self._buffers():
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                torch.distributed.all_gather_into_tensor(bucket.grad_data, own, group)
        trained = [(entry, p) for entry, p in self.network.parameters if p.requires_grad]
        return [(entry, p.main_grad) for entry, p in trained]  # type: ignore[attr-defined]

    def reset_optimizer(self) -> None:
        """Adam starts afresh at its next step. The float32 master weights stay."""
        self._guards.before_step()
        self._clear_moments()

    def _clear_moments(self) -> None:
        self.adam_steps = 0
        if self._host_adam:
            self._host_adam.reset()
        for adam in self._adams:
            adam.state.clear()
        for group in self._optimizer.param_groups:
            group.pop("step", None)  # where the fused Adams of Apex and Transformer Engine count

    def compute_gradients(self, update: Update, advance: Advance = silent) -> dict[str, float]:
        """Leaves the gradient of the update's loss in `main_grad`, reduced to its owners."""
        self.weights.fetch(to_change=True)
        self._prepare(update)
        self._allocate_gradients()

        def attempt() -> Tensor:
            for replica in self.replicas:
                replica.zero_grad_buffer()
            self._optimizer.zero_grad()
            return self._accumulate(update, advance)

        with self.clock.timing():  # without the reduction, in which all wait for the slowest
            sums = self.recovery.run(update, attempt)
        for pack in update.packs:
            attended = np.diff(pack.bounds).astype(np.int64) @ np.diff(pack.key_bounds)
            self.clock.count(1, len(pack.tokens), len(pack.rows), int(attended))
        self.network.sum_partial_gradients()
        finalize_model_grads(self.replicas)
        totals = (sums * self.network.groups.reports).cpu()  # each token counts once
        torch.distributed.all_reduce(totals, group=self.network.groups.world.host)
        return self._metrics(totals, update)

    def updates_in(self, batch: Batch) -> list[Update]:
        """Its optimizer steps in one epoch over the batch."""
        return batch.updates

    def work_metrics(self, updates: Sequence[Update]) -> dict[str, float]:
        """The figures on how much these updates, a whole step's, computed."""
        return {}

    def _prepare(self, update: Update) -> None:  # noqa: B027
        """What all ranks do together before `_accumulate`, which one rank may repeat alone."""

    @abstractmethod
    def _accumulate(self, update: Update, advance: Advance) -> Tensor:
        """Runs this rank's packs forward and backward. Returns its sums for `_metrics`."""

    @abstractmethod
    def _metrics(self, totals: Tensor, update: Update) -> dict[str, float]:
        """The update's metrics, from the sums of `_accumulate` over all ranks."""

    def _allocate_gradients(self) -> None:
        for gradients in self._gradient_buffers():
            if gradients.untyped_storage().nbytes() != gradients.nbytes:
                gradients.untyped_storage().resize_(gradients.nbytes)

    def _free_gradients(self) -> None:
        for gradients in self._gradient_buffers():
            gradients.untyped_storage().resize_(0)

    def _gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self._buffers()]

    def _buffers(self) -> Iterator[Any]:
        """Megatron's flat buffers, which hold the parameters and their gradients."""
        for replica in self.replicas:
            yield from replica.buffers
            yield from replica.expert_parallel_buffers


def _wrap_in_ddp(network: Network) -> list[DistributedDataParallel]:
    """Moves the network's parameters into Megatron's buffers. Load their values afterwards."""
    # One reduction for each update, so ranks needn't have equally many micro-batches.
    config = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=False
    )
    for _, weight in network.parameters:
        if weight.requires_grad:  # or Megatron's buffer would be a second copy
            weight.data = weight.new_zeros(()).expand(weight.shape)
    return [DistributedDataParallel(chunk.config, config, chunk) for chunk in network.chunks]


def _build_optimizer(
    replicas: list[DistributedDataParallel], settings: Optimizer, dtype: torch.dtype
) -> MegatronOptimizer:
    config = OptimizerConfig(
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.beta1,
        adam_beta2=settings.beta2,
        adam_eps=settings.eps,
        use_distributed_optimizer=True,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
    )
    # No overrides: norms and biases decay too, as in torch's AdamW and in verl.
    optimizer = get_megatron_optimizer(config, replicas, config_overrides={})
    # The dense one is a stub if only experts have adapters.
    optimizer.chained_optimizers = [
        each for each in optimizer.chained_optimizers if not each.is_stub_optimizer
    ]
    if isinstance(optimizer.chained_optimizers[0].optimizer, torch.optim.AdamW):
        for group in optimizer.param_groups:
            group["fused"] = True  # the default makes a temporary copy of the state
    return optimizer


def _owned_shards(distributed: MegatronOptimizer) -> list[Shard]:
    """The ranges of the parameters that Megatron gave this rank, each with its master."""
    parameters = chain(*distributed.model_fp32_groups, *distributed.model_float16_groups)
    weights = chain(*distributed.shard_fp32_groups, *distributed.shard_float16_groups)
    masters = chain(*distributed.shard_fp32_groups, *distributed.shard_fp32_from_float16_groups)
    shards = []
    for parameter, weight, master in zip(parameters, weights, masters, strict=True):
        start = distributed._get_model_param_range_map(parameter)["param"].start
        shards.append(Shard(parameter, start, weight, (master,)))
    return shards


@torch.no_grad()
def _unround_masters(shards: Sequence[Shard], network: Network) -> None:
    """Megatron copies the masters from the rounded weights. Some are more exact in the files."""
    entries = {parameter: entry for entry, parameter in network.parameters}
    for shard in shards:
        entry = entries[shard.parameter]
        if entry.stored_in_float32:
            (master,) = shard.state
            values = network.read_unrounded(entry, shard.parameter).flatten()
            master.copy_(values[shard.start : shard.start + len(master)])


def _frozen_shards(network: Network) -> list[Shard]:
    """The parameters that don't learn, each with a float32 copy on the host for checkpoints."""
    shards = []
    for _, parameter in network.parameters:
        if not parameter.requires_grad:
            weight = parameter.view(-1)
            shards.append(
                Shard(parameter, 0, weight, (weight.to("cpu", torch.float32, copy=True),))
            )
    return shards
