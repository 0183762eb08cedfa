"""The router of a mixture: which experts a token goes to, and with what weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.kernels.matmul import add_product, float32_product
from megarl.models.blocks.experts import Router


class Tally(NamedTuple):
    """Sums over trained tokens, with a row for each of the model's layers."""

    counts: Tensor  # [layers, experts]: the tokens that went to each expert
    probabilities: Tensor  # [layers, experts]: the router's. Only with a balancing loss
    replayed: Tensor  # [layers]: the tokens that were given their experts
    rerouted: Tensor  # [layers]: those of them for which the router would have chosen others
    z_losses: Tensor  # [layers]: the squared log-sum-exp of the logits. Only with that loss


@dataclass
class Routing:
    """What the routers of a stage know of one pack, for the tokens that they see."""

    layers: list[int]  # the stage's layers with experts
    given: Tensor | None = None  # [tokens, layers, k]: the experts to replay
    is_given: Tensor | None = None  # [tokens, 1]. Other tokens route for themselves
    is_trained: Tensor | None = None  # [tokens, 1]: those in `tally` and the balancing loss
    tally: Tally | None = None
    # [model's layers, experts]: the balancing loss for each unit of a token's probability
    penalties: Tensor | None = None
    z_weight: float = 0.0  # of each trained token's z-loss
    # Each layer's experts, once its forward pass has run. Recomputation uses them again.
    chosen: dict[int, Tensor] = field(default_factory=dict)


class TopKRouter(torch.nn.Module):
    """Scores and weights in float32. Replayed experts get their weights from the same scores."""

    def __init__(self, rule: Router, hidden: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.rule = rule
        self.weight = torch.nn.Parameter(
            torch.empty(rule.experts, hidden, dtype=dtype, device=device)
        )
        if rule.biased:
            self.bias = torch.nn.Parameter(torch.empty(rule.experts, dtype=dtype, device=device))
        if rule.scores == "sigmoid":
            bias = torch.empty(rule.experts, dtype=torch.float32, device=device)
            self.choice_bias = torch.nn.Parameter(bias, requires_grad=False)

    def forward(self, tokens: Tensor, routing: Routing, layer: int) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, k]."""
        logits = _Logits.apply(tokens, self.weight)
        if self.rule.biased:
            logits = logits + self.bias
        if layer not in routing.chosen:
            routing.chosen[layer] = self._choose(logits.detach(), routing, layer).short()
        experts = routing.chosen[layer].long()
        weights = self._weights(logits, experts)
        if routing.penalties is not None and logits.requires_grad:
            assert routing.is_trained is not None
            probabilities = self._probabilities(logits) * routing.is_trained
            weights = _WithLoss.apply(weights, (probabilities * routing.penalties[layer]).sum())
        if routing.z_weight and logits.requires_grad:
            weights = _WithLoss.apply(weights, routing.z_weight * _z_loss(logits, routing))
        return experts, weights

    def _choose(self, logits: Tensor, routing: Routing, layer: int) -> Tensor:
        own = self._best(logits)
        experts = own
        if routing.given is not None and routing.is_given is not None:
            given = routing.given[:, routing.layers.index(layer)]
            experts = torch.where(routing.is_given, given.long(), own)
        tally = routing.tally
        if tally is None or routing.is_trained is None:
            return experts

        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, experts, True)
        tally.counts[layer] += (is_chosen & routing.is_trained).sum(0)
        if routing.penalties is not None:
            tally.probabilities[layer] += (self._probabilities(logits) * routing.is_trained).sum(0)
        if routing.z_weight:
            tally.z_losses[layer] += _z_loss(logits, routing)
        if routing.is_given is not None:
            is_replayed = routing.is_given & routing.is_trained
            agrees = is_chosen.gather(1, own).all(1, keepdim=True)
            tally.replayed[layer] += is_replayed.sum()
            tally.rerouted[layer] += (is_replayed & ~agrees).sum()
        return experts

    def _best(self, logits: Tensor) -> Tensor:
        """The router's own choice."""
        rule = self.rule
        scores = logits
        if rule.scores == "sigmoid":
            scores = logits.sigmoid() + self.choice_bias
        if rule.top_groups < rule.groups:
            by_group = scores.unflatten(1, (rule.groups, -1))
            group_scores = by_group.topk(2, sorted=False).values.sum(2)
            best_groups = group_scores.topk(rule.top_groups, sorted=False).indices
            is_dropped = torch.ones_like(group_scores, dtype=torch.bool)
            is_dropped.scatter_(1, best_groups, False)
            scores = by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        return scores.topk(rule.top_k, sorted=False).indices

    def _weights(self, logits: Tensor, experts: Tensor) -> Tensor:
        rule = self.rule
        if rule.scores == "sigmoid":
            weights = logits.gather(1, experts).sigmoid()
            if rule.normalized:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
            return weights * rule.scale
        if rule.normalized:
            return logits.gather(1, experts).softmax(1)
        return logits.softmax(1).gather(1, experts)

    def _probabilities(self, logits: Tensor) -> Tensor:
        """A token's scores for all experts, divided by their sum."""
        if self.rule.scores == "sigmoid":
            return torch.nn.functional.logsigmoid(logits).softmax(1)
        return logits.softmax(1)


def _z_loss(logits: Tensor, routing: Routing) -> Tensor:
    """The sum over the trained tokens."""
    assert routing.is_trained is not None
    return (logits.logsumexp(1, keepdim=True).square() * routing.is_trained).sum()


class _Logits(torch.autograd.Function):
    """tokens @ weight.T in float32, without a float32 copy of the tokens."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.weight = weight
        return float32_product(tokens, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (tokens,) = ctx.saved_tensors
        grad = grad.to(tokens.dtype)
        if not ctx.weight.is_leaf:  # it is merged with an adapter
            return grad @ ctx.weight, grad.T @ tokens
        if ctx.weight.requires_grad:
            add_product(ctx.weight.main_grad, grad.T, tokens)
        return grad @ ctx.weight, None


class _WithLoss(torch.autograd.Function):
    """Returns `x`, and adds `loss` to whatever loss the backward pass comes from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())
