"""The steps around the experts' products, in plain torch. `experts_triton` has the same."""

import torch
from torch import Tensor


def sum_rows(x: Tensor, index: Tensor) -> Tensor:
    """For each row of `index`, the sum of the rows of `x` that it names. -1 names none."""
    padded = torch.cat([x, x.new_zeros(1, x.shape[1])])
    total = x.new_zeros(len(index), x.shape[1], dtype=torch.float32)
    for column in index.unbind(1):
        total += padded[column]
    return total.to(x.dtype)


def activate(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    """silu(gate) * up, times each row's weight."""
    gate, up = gate_and_up.float().chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up * weights[:, None]).to(gate_and_up.dtype)


def activate_backward(gate_and_up: Tensor, weights: Tensor, grad: Tensor) -> Tensor:
    """Returns the weights' gradient, and overwrites two arguments to save memory.

    `gate_and_up` becomes its own gradient, and `grad` becomes the result of `activate`.
    """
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
