"""The steps around the experts' products, in plain torch. `experts_triton` has the same."""

from functools import partial

import torch
from torch import Tensor

CLAMPED_SLOPE = 1.702  # of the sigmoid, with which the gate comes close to a GELU


def sum_rows(x: Tensor, index: Tensor) -> Tensor:
    """For each row of `index`, the sum of the rows of `x` that it names. -1 names none."""
    padded = torch.cat([x, x.new_zeros(1, x.shape[1])])
    total = x.new_zeros(len(index), x.shape[1], dtype=torch.float32)
    for column in index.unbind(1):
        total += padded[column]
    return total.to(x.dtype)


def activate(gate_and_up: Tensor, weights: Tensor, limit: float | None = None) -> Tensor:
    """silu(gate) * up, or with a limit gpt-oss's activation, times each row's weight."""
    if limit is not None:
        return (_clamped(gate_and_up.float(), limit) * weights[:, None]).to(gate_and_up.dtype)
    gate, up = gate_and_up.float().chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up * weights[:, None]).to(gate_and_up.dtype)


def _clamped(gate_and_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-limit, limit) + 1)


def activate_backward(
    gate_and_up: Tensor, weights: Tensor, grad: Tensor, limit: float | None = None
) -> Tensor:
    """Returns the weights' gradient, and overwrites two arguments to save memory.

    `gate_and_up` becomes its own gradient, and `grad` becomes the result of `activate`.
    """
    if limit is not None:
        product, by_inputs = torch.autograd.functional.vjp(
            partial(_clamped, limit=limit), gate_and_up.float(), grad * weights[:, None]
        )
        by_weight = (grad * product).sum(1)
        gate_and_up.copy_(by_inputs)
        grad.copy_(product * weights[:, None])
        return by_weight
    gate, up = gate_and_up.float().chunk(2, 1)
    sigmoid = gate.sigmoid()
    product = gate * sigmoid * up
    weighted_grad = grad * weights[:, None]
    by_weight = (grad * product).sum(1)
    by_gate = weighted_grad * up * sigmoid * (1 + gate * (1 - sigmoid))
    by_up = weighted_grad * gate * sigmoid
    gate_and_up.copy_(torch.cat([by_gate, by_up], 1))
    grad.copy_(product * weights[:, None])
    return by_weight


def accumulate(total: Tensor, term: Tensor) -> None:
    """total += term, where `total` is float32."""
    total += term
