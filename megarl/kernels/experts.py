"""Tokens through a rank's experts: a permutation, two grouped products, and a sum for each token.

A row is one token on its way through one expert. The router's weight scales a row between the
products, so the backward pass needs only the tokens and the first product. Nothing here waits for
the device, and nothing adds atomically, so results repeat exactly.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.kernels import experts_torch

NOWHERE = -1


def _ops(x: Tensor) -> ModuleType:
    if x.is_cuda:
        from megarl.kernels import experts_triton

        return experts_triton
    return experts_torch


class Permutation(NamedTuple):
    """Copies of tokens in another order. NOWHERE marks a row or a copy that doesn't exist."""

    token_of_row: Tensor  # [rows, 1]
    rows_of_token: Tensor  # [tokens, most copies]

    @classmethod
    def of(cls, order: Tensor, tokens: int, copies: int, spare: int = 0) -> "Permutation":
        """Row i is the copy `order[i]` of all tokens x copies. `spare` empty ones follow those."""
        real = tokens * copies
        token_of_row = torch.where(order < real, order // copies, NOWHERE)
        rows = order.new_full((real + spare,), NOWHERE)
        rows.scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(token_of_row[:, None], rows[:real].view(tokens, copies))

    def spread(self, tokens: Tensor) -> Tensor:
        """Copies each token to its rows."""
        return _SumRows.apply(tokens, self.token_of_row, self.rows_of_token)

    def collect(self, rows: Tensor) -> Tensor:
        """Sums each token's rows."""
        return _SumRows.apply(rows, self.rows_of_token, self.token_of_row)


class _SumRows(torch.autograd.Function):
    """`sum_rows`, whose gradient is the same with the inverse index."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _ops(x).sum_rows(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return _ops(grad).sum_rows(grad, inverse), None, None


class Clamp(NamedTuple):
    """What gpt-oss's experts have besides their matrices."""

    bias: Tensor  # of the first product: [experts, 2 x neurons]
    limit: float


def apply_experts(
    tokens: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    rows: int,
    clamp: Clamp | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs.

    `experts` and the float32 `weights` are [tokens, k]. Of the experts, `rows` are indices of the
    stacks `gate_and_up` and `down`. The others are the stacks' length, and are left out. The
    stacks' gradients go straight into their float32 `main_grad`.
    """
    count = len(down)
    # Every expert gets a row of zeros, so that no grouped product has an empty group.
    each_once = torch.arange(count, dtype=torch.int16, device=tokens.device)
    choices = torch.cat([experts.flatten().short(), each_once])
    by_expert, order = choices.sort(stable=True)
    ends = torch.searchsorted(by_expert, each_once, right=True, out_int32=True)
    order = order[: rows + count]
    permutation = Permutation.of(order, len(experts), experts.shape[1], spare=count)
    row_weights = torch.cat([weights.flatten(), weights.new_zeros(count)]).gather(0, order)
    arguments = (tokens, row_weights, gate_and_up, down, permutation, ends)
    if clamp is None:
        return _Experts.apply(*arguments, None, None, None)
    return _Experts.apply(*arguments, *clamp, by_expert[: len(order), None] == each_once)


def _weights(stack: Tensor) -> Tensor:
    """The stack, merged with its adapter if it has one."""
    adapted = getattr(stack, "adapted", None)
    return adapted.merged() if adapted else stack


def _add_gradient(stack: Any, by_outputs: Tensor, inputs: Tensor, ends: Tensor) -> None:
    if adapted := getattr(stack, "adapted", None):
        adapted.add_grouped_gradients(by_outputs, inputs, ends)
    elif stack.requires_grad:
        _ops(inputs).accumulate(stack.main_grad, torch._grouped_mm(by_outputs.T, inputs, ends))


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        row_weights: Tensor,
        gate_and_up: Tensor,
        down: Tensor,
        permutation: Permutation,
        ends: Tensor,
        bias: Tensor | None,
        limit: float | None,
        is_of_expert: Tensor | None,  # [rows, experts], if there is a bias
    ) -> Tensor:
        ops = _ops(tokens)
        rows = ops.sum_rows(tokens, permutation.token_of_row)
        inner = torch._grouped_mm(rows, _weights(gate_and_up).mT, ends)
        del rows
        if bias is not None and is_of_expert is not None:
            inner.addmm_(is_of_expert.to(bias.dtype), bias)
        outputs = torch._grouped_mm(
            ops.activate(inner, row_weights, limit), _weights(down).mT, ends
        )
        ctx.save_for_backward(tokens, row_weights, inner, ends, *permutation)
        ctx.limit = limit
        ctx.is_of_expert = is_of_expert
        ctx.stacks = (gate_and_up, down)
        return ops.sum_rows(outputs, permutation.rows_of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops = _ops(grad)
        tokens, row_weights, inner, ends, token_of_row, rows_of_token = ctx.saved_tensors
        gate_and_up, down = ctx.stacks

        by_outputs = ops.sum_rows(grad, token_of_row)
        # This is its gradient, until the next line.
        activation = torch._grouped_mm(by_outputs, _weights(down), ends)
        by_weights = ops.activate_backward(inner, row_weights, activation, ctx.limit)
        by_inner = inner  # which that has overwritten too
        _add_gradient(down, by_outputs, activation, ends)
        del by_outputs, activation

        rows = ops.sum_rows(tokens, token_of_row)
        _add_gradient(gate_and_up, by_inner, rows, ends)
        del rows
        by_rows = torch._grouped_mm(by_inner, _weights(gate_and_up), ends)
        by_bias = None
        if ctx.is_of_expert is not None:
            by_bias = ctx.is_of_expert.T.to(by_inner.dtype) @ by_inner
        by_tokens = ops.sum_rows(by_rows, rows_of_token)
        return by_tokens, by_weights, None, None, None, None, by_bias, None, None
