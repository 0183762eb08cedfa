"""A model that learns: Megatron's DDP and distributed optimizer around a Network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megarl.config.algorithm import Optimizer
from megarl.config.memory import Memory
from megarl.errors import DivergedError
from megarl.models.entry import Entry
from megarl.monitor.progress import Advance, silent
from megarl.training.batch import Batch, Update
from megarl.training.host_adam import HostAdam, Shard
from megarl.training.network import Network
from megarl.training.offload import Weights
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
        self.adam_steps = 0
        self.skipped = 0  # updates in a row
        self._guards = guards or Guards()
        self._keeps_gradients = "gradients" not in memory.offloaded
        # One reduction for each update, so ranks needn't have equally many micro-batches.
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=False
        )
        for _, weight in network.parameters:  # or Megatron's buffer would be a second copy
            weight.data = weight.new_zeros(()).expand(weight.shape)
        self.replicas = [DistributedDataParallel(c.config, ddp, c) for c in network.chunks]
        network.load()
        self._size_gradients(0)  # which leaves room for the master weights, even if they can't stay
        config = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            adam_eps=settings.eps,
            use_distributed_optimizer=True,
            bf16=network.dtype == torch.bfloat16,
            params_dtype=network.dtype,
        )
        # No overrides: norms and biases decay too, as in torch's AdamW and in verl.
        self._optimizer = get_megatron_optimizer(config, self.replicas, config_overrides={})
        if isinstance(self._optimizer.optimizer, torch.optim.AdamW):
            for group in self._optimizer.param_groups:
                group["fused"] = True  # the default makes a temporary copy of the state
        (own,) = self._optimizer.chained_optimizers
        self._shards = [
            Shard(p, own._get_model_param_range_map(p)["param"].start, weight, (main,))
            for p, weight, main in zip(
                chain(*own.model_fp32_groups, *own.model_float16_groups),
                chain(*own.shard_fp32_groups, *own.shard_float16_groups),
                chain(*own.shard_fp32_groups, *own.shard_fp32_from_float16_groups),
                strict=True,
            )
        ]
        self._host = None
        if "optimizer" in memory.offloaded:
            self._host = HostAdam(self._shards, settings, memory.optimizer_step == "host")
        self.weights = Weights(
            (p for _, p in network.parameters), self.role in memory.offloaded, network.device
        )
        network.wait()

    def describe(self) -> str:
        if self._host:
            return "torch's fused AdamW, with its state on the host"
        library = type(self._optimizer.optimizer).__module__.partition(".")[0]
        adam = {"torch": "torch's fused AdamW (neither Transformer Engine nor Apex in use)"}
        apex = hasattr(layers.fused_weight_gradient_mlp_cuda, "__file__")
        return adam.get(library, f"{library}'s FusedAdam") + apex * ", Apex's gradient accumulation"

    def update(self, update: Update, lr: float, advance: Advance = silent) -> dict[str, float]:
        """The norm is the same on all ranks, so all of them skip an update or none does."""
        metrics, role = self.compute_gradients(update, advance), self.role
        if math.isfinite(norm := self.gradient_norm()):
            self._step(norm, lr)
            self.skipped = 0
            metrics |= {f"{role}/grad_norm": norm, f"{role}/lr": lr}
        else:
            self.skipped, metrics = self.skipped + 1, {}
        if not self._keeps_gradients:
            self._size_gradients(0)
        if self.skipped and self.skipped >= self._guards.max_skipped:
            raise DivergedError(
                f"The {role}'s gradient norm is {norm}, and has not been finite for {self.skipped} "
                "update(s) in a row. Check the rewards' scale, or lower its learning rate."
            )
        return metrics | {f"{role}/skipped_updates": float(self.skipped > 0)}

    def _step(self, norm: float, lr: float) -> None:
        if clip := self.settings.grad_clip:
            clip_grad_by_total_norm_fp32(self._optimizer.get_parameters(), clip, norm)
        self._guards.before_step()
        self.adam_steps += 1
        if self._host:
            self._host.step(lr, self.adam_steps)
            for replica in self.replicas:
                replica.start_param_sync()
        else:
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step_with_ready_grads()
        self.network.wait()  # a checkpoint reads the state on a stream of its own

    def shards(self) -> list[Shard]:
        """The live state. A float32 model's masters may be its weights, which may be parked."""
        if self._host:
            kinds = 3 if self.adam_steps else 1
            return [shard._replace(state=shard.state[:kinds]) for shard in self._host.shards]
        state, names = self._optimizer.optimizer.state, _MOMENTS if self.adam_steps else ()
        return [
            shard._replace(state=(*shard.state, *(state[shard.state[0]][name] for name in names)))
            for shard in self._shards
        ]

    @contextmanager
    def restoring(self, adam_steps: int) -> Iterator[list[Shard]]:
        """The caller fills in the state. The model's weights then follow the masters."""
        self._clear_moments()
        self.adam_steps, adam = adam_steps, self._optimizer.optimizer
        with self.weights.changing(), torch.no_grad():
            for group in adam.param_groups if adam_steps and not self._host else ():
                for main in group["params"]:
                    adam.state[main] = {name: torch.zeros_like(main) for name in _MOMENTS}
                    if isinstance(adam, torch.optim.AdamW):  # never one tensor for all
                        adam.state[main]["step"] = main.new_full((), adam_steps)
                if not isinstance(adam, torch.optim.AdamW):
                    group["step"] = adam_steps
            yield (shards := self.shards())
            for shard in shards:
                shard.weight.detach().copy_(shard.state[0])
            for replica in self.replicas:
                replica.start_param_sync()
            self.network.wait()

    def gradient_norm(self) -> float:
        """Over all ranks. It also hands the gradients to the optimizer."""
        self._optimizer.prepare_grads()
        return self._optimizer.get_grad_norm()

    def gradient_shards(self) -> list[tuple[Entry, Tensor]]:
        """Each parameter's gradient, collected from the data-parallel ranks that own its parts."""
        for replica in self.replicas:
            group = replica.dp_cp_group
            for bucket in (bucket for buffer in replica.buffers for bucket in buffer.buckets):
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                torch.distributed.all_gather_into_tensor(bucket.grad_data, own, group)
        return [(entry, p.main_grad) for entry, p in self.network.parameters]  # type: ignore[attr-defined]

    def reset_optimizer(self) -> None:
        """Adam starts afresh at its next step. The float32 master weights stay."""
        self._guards.before_step()
        self._clear_moments()

    def _clear_moments(self) -> None:
        self.adam_steps = 0
        if self._host:
            self._host.reset()
        self._optimizer.optimizer.state.clear()
        for group in self._optimizer.param_groups:
            group.pop("step", None)  # where the fused Adams of Apex and Transformer Engine count

    def compute_gradients(self, update: Update, advance: Advance = silent) -> dict[str, float]:
        """Leaves the gradient of the update's loss in `main_grad`, reduced to its owners."""
        self.weights.fetch(to_change=True)
        self._size_gradients(1)

        def attempt() -> Tensor:
            for replica in self.replicas:
                replica.zero_grad_buffer()
            self._optimizer.zero_grad()
            return self._accumulate(update, advance)

        sums = self.recovery.run(update, attempt)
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

    @abstractmethod
    def _accumulate(self, update: Update, advance: Advance) -> Tensor:
        """Runs this rank's packs forward and backward. Returns its sums for `_metrics`."""

    @abstractmethod
    def _metrics(self, totals: Tensor, update: Update) -> dict[str, float]: ...

    def _size_gradients(self, present: int) -> None:
        for buffer in (buffer for replica in self.replicas for buffer in replica.buffers):
            storage, size = buffer.grad_data.untyped_storage(), present * buffer.grad_data.nbytes
            if storage.nbytes() != size:
                storage.resize_(size)
