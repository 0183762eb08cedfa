"""A layer's experts on this rank, and the exchange of tokens with the ranks that have the rest.

A token travels once to each rank that has any of its experts, and comes back as the sum of their
outputs. All ranks of `ProcessGroups.experts` must run the same passes.
"""

import math
from typing import NamedTuple

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.kernels.experts import Clamp, Permutation, apply_experts
from megarl.models.blocks.experts import MAX_LOAD, ClampedExperts, Experts


class _Traffic(NamedTuple):
    """What the ranks of an exchange send to each other. Tables are on the host, as [from, to]."""

    is_sent: Tensor  # [this rank's tokens, ranks], on the device
    tokens: Tensor
    rows: Tensor  # a token counts once for each of its experts there
    own_tokens: Tensor  # that each rank has before the exchange


class RoutedExperts(torch.nn.Module):
    """This rank's stacks of expert weights."""

    def __init__(self, block: Experts, groups: ProcessGroups, dtype: torch.dtype) -> None:
        super().__init__()
        layout = groups.layout
        self._groups = groups
        self._count = block.router.experts // layout.ep
        width = block.width // layout.etp

        def stack(rows: int, columns: int) -> torch.nn.Parameter:
            values = torch.empty(
                self._count, rows, columns, dtype=dtype, device=groups.world.device
            )
            parameter = torch.nn.Parameter(values)
            # Megatron then sums the gradient over the ranks that hold the same experts.
            parameter.allreduce = False  # type: ignore[attr-defined]
            return parameter

        self.gate_and_up = stack(2 * width, block.hidden)
        self.down = stack(block.hidden, width)
        self.inner_bias = None
        if isinstance(block, ClampedExperts):
            self._limit = block.limit
            bias = self.down.new_empty(block.router.experts, 2 * block.width)
            self.inner_bias = torch.nn.Parameter(bias)

    def forward(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its experts' outputs."""
        bias = self._own_bias()
        if not self._groups.layout.exchanges_tokens:
            return self._apply_own(tokens, experts, weights, bias, experts.numel())
        traffic = self._traffic(experts)
        rounds = self._rounds(traffic, top_k=experts.shape[1])
        if rounds == 1:
            return self._exchange(tokens, experts, weights, bias, traffic)
        # A round keeps nothing for the backward pass, which runs it again.
        shares = [values.tensor_split(rounds) for values in (tokens, experts, weights)]
        outputs = [
            tensor_parallel.checkpoint(self._round, False, *share, bias)
            for share in zip(*shares, strict=True)
        ]
        return torch.cat(outputs)

    def _own_bias(self) -> Tensor | None:
        """This rank's part of the inner bias, in the order of the rows of `gate_and_up`."""
        if self.inner_bias is None:
            return None
        groups = self._groups
        # TP ranks see different rows, so the backward pass sums their gradients.
        bias = tensor_parallel.copy_to_tensor_model_parallel_region(self.inner_bias, groups.tp)
        parts = bias.view(groups.layout.ep, self._count, groups.layout.etp, -1, 2)
        return parts[groups.ep.rank(), :, groups.etp.rank()].mT.flatten(1)

    def _apply_own(
        self, tokens: Tensor, experts: Tensor, weights: Tensor, bias: Tensor | None, rows: int
    ) -> Tensor:
        clamp = None if bias is None else Clamp(bias, self._limit)
        return apply_experts(
            tokens, experts, weights, self.gate_and_up, self.down, rows, clamp=clamp
        )

    def _round(
        self, tokens: Tensor, experts: Tensor, weights: Tensor, bias: Tensor | None
    ) -> Tensor:
        return self._exchange(tokens, experts, weights, bias, self._traffic(experts))

    def _traffic(self, experts: Tensor) -> _Traffic:
        """Tells all ranks what each will send. This is the layer's one wait for the device."""
        layout = self._groups.layout
        group = self._groups.experts
        ranks = group.size()
        rows = experts.new_zeros(len(experts), layout.ep)
        rows.scatter_add_(1, experts // self._count, torch.ones_like(experts))
        rows = rows.repeat_interleave(layout.etp, 1)  # each ETP rank has a part of the expert
        is_sent = rows > 0
        own = torch.cat([is_sent.sum(0), rows.sum(0), rows.new_full((1,), len(experts))])
        gathered = own.new_empty(ranks * len(own))
        torch.distributed.all_gather_into_tensor(gathered, own, group)
        tables = gathered.view(ranks, -1).cpu()
        return _Traffic(is_sent, tables[:, :ranks], tables[:, ranks:-1], tables[:, -1])

    def _rounds(self, traffic: _Traffic, top_k: int) -> int:
        """1, unless a rank would get too many rows. Then enough rounds for the worst routing."""
        even_rows = int(traffic.own_tokens.max()) * top_k * self._groups.layout.etp
        most_rows = MAX_LOAD * even_rows
        if traffic.rows.sum(0).max() <= most_rows:
            return 1
        worst_rows = int(traffic.own_tokens.sum()) * min(top_k, self._count)
        return math.ceil(worst_rows / most_rows)

    def _exchange(
        self,
        tokens: Tensor,
        experts: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        traffic: _Traffic,
    ) -> Tensor:
        group = self._groups.experts
        sent = traffic.tokens[group.rank()].tolist()
        received = traffic.tokens[:, group.rank()].tolist()
        by_rank = _by_rank(traffic.is_sent, sum(sent))

        def dispatch(values: Tensor) -> Tensor:
            return tensor_parallel.all_to_all(group, by_rank.spread(values), received, sent)

        arrived = dispatch(tokens)
        # As float32, the experts' numbers share the weights' message.
        routes = dispatch(torch.cat([experts.float(), weights], 1))
        arrived_experts, arrived_weights = routes.chunk(2, 1)
        local = arrived_experts.long() - self._groups.ep.rank() * self._count
        local = torch.where((local >= 0) & (local < self._count), local, self._count)

        rows = int(traffic.rows[:, group.rank()].sum())
        outputs = self._apply_own(arrived, local, arrived_weights, bias, rows)
        return by_rank.collect(tensor_parallel.all_to_all(group, outputs, sent, received))


def _by_rank(is_sent: Tensor, copies: int) -> Permutation:
    """The tokens for the first rank, then those for the second, and so on."""
    tokens, ranks = is_sent.shape
    destinations = torch.arange(ranks, dtype=torch.int16, device=is_sent.device)
    order = torch.where(is_sent, destinations, ranks).flatten().argsort(stable=True)
    return Permutation.of(order[:copies], tokens, ranks)
