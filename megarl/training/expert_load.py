"""How an update's trained tokens spread over the experts: metrics, and the routers' losses.

A layer's balancing loss is experts x the sum over experts of f x p, where f is an expert's share of
the choices and p is its mean probability. It is 1 when the load is even. Both are taken over the
whole update, so the counts must be known before its first backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from megarl.config.algorithm import Algorithm
from megarl.data.packing import Pack
from megarl.models.mixture import router_of
from megarl.models.router import Tally
from megarl.monitor.progress import silent
from megarl.training.batch import Update
from megarl.training.network import Network
from megarl.training.routes import Routes

IMBALANCE = "experts/load_imbalance"
REROUTED = "experts/rerouted_ratio"
REPLAYED = "experts/replayed_ratio"
BALANCE_LOSS = "experts/balance_loss"
Z_LOSS = "experts/z_loss"


class ExpertLoad:
    """Measures a learner's updates, and sets their routers' losses. All ranks call each method."""

    def __init__(self, network: Network, routes: Routes, algorithm: Algorithm) -> None:
        self._balance_coef = algorithm.balance_coef
        self._z_coef = algorithm.router_z_coef
        self._z_weight = 0.0
        self._network = network
        self._routes = routes
        self._rule = router_of(network.spec)
        self._layers = list(network.spec.expert_layers)
        self._tally = self._empty_tally()
        self._slopes: Tensor | None = None  # of the update's loss, by a token's probabilities

    def prepare(self, update: Update) -> None:
        """Counts the update's choices, if there is a balancing loss."""
        self._z_weight = self._z_coef / update.computed_tokens
        if not self._balance_coef:
            return
        is_known = not self._routes.layers or all(map(_has_all_routes, update.packs))
        if all(self._network.groups.world.gather(is_known)):
            counts = self._count_routes(update)
        else:
            counts = self._count_by_forward_pass(update)
        tokens = update.computed_tokens
        shares = counts / (tokens * self._rule.top_k)
        self._slopes = shares * self._rule.experts / (tokens * len(self._layers))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The passes in here are tallied from zero, and have the routers' losses."""
        self._tally = self._empty_tally()
        self._routes.tally = self._tally
        self._routes.z_weight = self._z_weight
        if self._slopes is not None:
            penalties = (self._balance_coef * self._slopes).float()
            self._routes.penalties = penalties.to(self._network.device)
        try:
            yield
        finally:
            self._routes.tally = None
            self._routes.penalties = None
            self._routes.z_weight = 0.0

    def metrics(self, update: Update) -> dict[str, float]:
        """Of the passes that were last measured."""
        tally = self._total()
        counts = tally.counts[self._layers]
        replayed = tally.replayed.sum().item()
        metrics = {
            IMBALANCE: (counts.amax(1) / counts.mean(1)).mean().item(),
            REPLAYED: replayed / (update.computed_tokens * len(self._layers)),
        }
        if replayed:
            metrics[REROUTED] = tally.rerouted.sum().item() / replayed
        if self._slopes is not None:
            metrics[BALANCE_LOSS] = (self._slopes * tally.probabilities).sum().item()
        if self._z_coef:
            metrics[Z_LOSS] = tally.z_losses.sum().item() / update.computed_tokens
        return metrics

    def loss(self, metrics: dict[str, float]) -> float:
        """The routers' part of the loss of the update that has these metrics."""
        balance = self._balance_coef * metrics.get(BALANCE_LOSS, 0)
        return balance + self._z_coef * metrics.get(Z_LOSS, 0)

    def _count_routes(self, update: Update) -> Tensor:
        groups = self._network.groups
        counts = np.zeros((self._network.spec.layers, self._rule.experts))
        packs = update.packs if groups.tp.rank() == 0 else []  # the others have the same
        for pack in packs:
            if pack.routes is None:  # it has no rows, or this stage no experts
                continue
            for column, layer in enumerate(self._routes.layers):
                choices = pack.routes.experts[pack.rows, column].ravel()
                counts[layer] += np.bincount(choices, minlength=self._rule.experts)
        total = torch.from_numpy(counts)
        torch.distributed.all_reduce(total, group=groups.world.host)
        return total

    @torch.no_grad()
    def _count_by_forward_pass(self, update: Update) -> Tensor:
        network = self._network
        with self.measuring():
            network.run(network.chunks, update.packs, lambda _, hidden: hidden.sum(), silent)
        return self._total().counts

    def _empty_tally(self) -> Tally:
        def zeros(*shape: int) -> Tensor:
            layers = self._network.spec.layers
            return torch.zeros(layers, *shape, dtype=torch.float64, device=self._network.device)

        return Tally(
            zeros(self._rule.experts), zeros(self._rule.experts), zeros(), zeros(), zeros()
        )

    def _total(self) -> Tally:
        """The tally over all ranks, on the host."""
        groups = self._network.groups
        flat = torch.cat([sums.flatten() for sums in self._tally]).cpu()
        if groups.tp.rank() > 0 and not groups.layout.sequence_parallel:
            flat.zero_()  # it saw the same tokens as the first TP rank
        torch.distributed.all_reduce(flat, group=groups.world.host)
        parts = flat.split([sums.numel() for sums in self._tally])
        return Tally(
            *(part.view(sums.shape) for part, sums in zip(parts, self._tally, strict=True))
        )


def _has_all_routes(pack: Pack) -> bool:
    """Whether the experts of all of the pack's trained tokens are known."""
    if pack.routes is None:
        return not len(pack.rows)
    return bool(pack.routes.is_known[pack.rows].all())
