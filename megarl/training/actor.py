"""The model that learns: Megatron's DDP and distributed optimizer around a Network."""

import math
from collections.abc import Iterator, Sequence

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

from megarl.algorithms.objective import GAPS, PER_TOKEN, WEIGHTED, actor_loss
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.data.packing import Pack
from megarl.errors import RunError
from megarl.kernels.head import Scores
from megarl.kernels.head_torch import Factors
from megarl.models.table import Entry
from megarl.monitor.progress import Advance, silent
from megarl.training.batch import Update
from megarl.training.network import Network


class Actor:
    def __init__(
        self,
        network: Network,
        algorithm: Algorithm,
        settings: Optimizer,
        reference: Network | None = None,
    ) -> None:
        """Only the exact KL needs `reference`: the estimators read its log-probs from the packs."""
        self.reference = reference if algorithm.kl.estimator == "exact" else None
        self.network, self._algorithm, self._clip = network, algorithm, settings.grad_clip
        # One reduction for each update, so ranks needn't have equally many micro-batches.
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=False
        )
        self.replicas = [DistributedDataParallel(c.config, ddp, c) for c in network.chunks]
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

    def describe(self) -> str:
        library = type(self._optimizer.optimizer).__module__.partition(".")[0]
        adam = {"torch": "torch's fused AdamW (neither Transformer Engine nor Apex in use)"}
        apex = hasattr(layers.fused_weight_gradient_mlp_cuda, "__file__")
        return adam.get(library, f"{library}'s FusedAdam") + apex * ", Apex's gradient accumulation"

    def update(self, update: Update, lr: float, advance: Advance = silent) -> dict[str, float]:
        metrics = self.compute_gradients(update, advance)
        if not math.isfinite(norm := self.gradient_norm()):
            raise RunError(
                f"The gradient norm is {norm}. Check the rewards' scale, or lower optimizer.lr."
            )
        if self._clip:
            clip_grad_by_total_norm_fp32(self._optimizer.get_parameters(), self._clip, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step_with_ready_grads()
        return metrics | {"actor/grad_norm": norm, "actor/lr": lr}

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

    def compute_gradients(self, update: Update, advance: Advance = silent) -> dict[str, float]:
        """Leaves the gradient of the update's loss in `main_grad`, reduced to its owners."""
        network = self.network
        sums = torch.zeros(len(WEIGHTED + PER_TOKEN), dtype=torch.float64, device=network.device)
        frozen: list[Factors] = []

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            columns = {name: network.upload(values) for name, values in pack.columns.items()}

            def loss(scores: Scores, rows: slice) -> Tensor:
                chunk = {name: values[rows] for name, values in columns.items()}
                value, figures = actor_loss(self._algorithm, *scores, chunk)
                sums.add_(figures)
                return value

            head = network.head(self._algorithm.kl.estimator)
            weight_grad = network.chunks[-1].head_weight.main_grad[: len(head.weight)]  # type: ignore[attr-defined]
            targets = network.upload(pack.targets)
            reference = frozen.pop(0) if self.reference else columns.get("reference")
            gradient = head.backward(hidden, targets, loss, weight_grad, reference)
            return (hidden * gradient).sum()  # has the loss's gradient, though not its value

        for replica in self.replicas:
            replica.zero_grad_buffer()
        self._optimizer.zero_grad()
        for packs in self._windows(update.packs):
            frozen += self.reference.factors(packs) if self.reference else []
            with torch.enable_grad():
                network.run(self.replicas, packs, finish, advance)
        finalize_model_grads(self.replicas)

        totals = (sums * network.groups.reports).cpu()
        torch.distributed.all_reduce(totals, group=network.groups.world.host)
        totals[len(WEIGHTED) :] /= update.computed_tokens
        metrics = dict(zip(WEIGHTED + PER_TOKEN, totals.tolist(), strict=True))
        # Skipped tokens never clip. They count in the entropy too, or its collapse would be hidden.
        for tag in ("actor/pg_clipfrac", "actor/entropy"):
            metrics[tag] *= update.computed_tokens / update.response_tokens
        metrics["actor/entropy"] += update.skipped_entropy / update.response_tokens
        for tag in GAPS if update.old == "engine" else ():
            del metrics[tag]  # it would compare the engine with itself
        if not self._algorithm.kl.coef:
            del metrics["actor/kl_loss"]  # without a reference it is unknown, not 0
        return metrics

    def _windows(self, packs: Sequence[Pack]) -> Iterator[Sequence[Pack]]:
        """The reference runs ahead by just enough packs to keep a pipeline full."""
        stages = self.network.groups.layout.pp
        size = len(packs) if not self.reference else 1 if stages == 1 else 4 * stages
        while len(packs) >= 2 * size:
            yield packs[:size]
            packs = packs[size:]
        yield packs
