"""The steps around the experts' products, as one pass each. `experts_torch` describes them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.experts_torch import CLAMPED_SLOPE

_WIDEST_BLOCK = 2048
_TILE_ROWS = 4
_TILE_COLUMNS = 256


@triton.jit
def _sum_rows_kernel(
    x: tl.tensor, index: tl.tensor, out: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        source = tl.load(index + row * TERMS + term).to(tl.int64)
        exists = tl.broadcast_to(source, [BLOCK]) >= 0
        total += tl.load(x + source * WIDTH + column, live & exists, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), live)


def sum_rows(x: Tensor, index: Tensor) -> Tensor:
    rows, terms = index.shape
    width = x.shape[1]
    if not rows or not len(x):
        return x.new_zeros(rows, width)
    out = x.new_empty(rows, width)
    block = min(triton.next_power_of_2(width), _WIDEST_BLOCK)
    programs = rows * triton.cdiv(width, block)
    _sum_rows_kernel[(programs,)](x.contiguous(), index.contiguous(), out, terms, width, block)
    return out


@triton.jit(do_not_specialize=["rows"])
def _activate_kernel(
    gate_and_up: tl.tensor, weights: tl.tensor, activation: tl.tensor, by_weights: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
) -> None:  # fmt: skip
    """In the backward pass, `activation` holds its own gradient to begin with."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    weight = tl.load(weights + row, row < rows, 0.0)[:, None]
    by_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        live = (row[:, None] < rows) & (column < WIDTH)
        gates = gate_and_up + row[:, None] * (2 * WIDTH) + column
        results = activation + row[:, None] * WIDTH + column
        gate = tl.load(gates, live, 0.0).to(tl.float32)
        up = tl.load(gates + WIDTH, live, 0.0).to(tl.float32)
        steep_gate = gate
        if LIMIT is not None:
            is_gate_free = gate <= LIMIT
            is_up_free = tl.abs(up) <= LIMIT
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
            steep_gate = SLOPE * gate
        sigmoid = tl.sigmoid(steep_gate)
        product = gate * sigmoid * up
        if BACKWARD:
            grad = tl.load(results, live, 0.0).to(tl.float32)
            by_weight += grad * product
            by_gate = grad * weight * up * sigmoid * (1 + steep_gate * (1 - sigmoid))
            by_up = grad * weight * gate * sigmoid
            if LIMIT is not None:
                by_gate = tl.where(is_gate_free, by_gate, 0.0)
                by_up = tl.where(is_up_free, by_up, 0.0)
            tl.debug_barrier()  # all threads have read what is overwritten next
            tl.store(gates, by_gate.to(gate_and_up.dtype.element_ty), live)
            tl.store(gates + WIDTH, by_up.to(gate_and_up.dtype.element_ty), live)
        tl.store(results, (product * weight).to(activation.dtype.element_ty), live)
    if BACKWARD:
        tl.store(by_weights + row, tl.sum(by_weight, 1), row < rows)


def _activate(
    gate_and_up: Tensor,
    weights: Tensor,
    activation: Tensor,
    by_weights: Tensor,
    backward: bool,
    limit: float | None,
) -> None:
    rows, width = activation.shape
    _activate_kernel[(triton.cdiv(rows, _TILE_ROWS),)](
        gate_and_up, weights, activation, by_weights, rows, width, backward, _TILE_ROWS,
        _TILE_COLUMNS, limit, CLAMPED_SLOPE,
    )  # fmt: skip


def activate(gate_and_up: Tensor, weights: Tensor, limit: float | None = None) -> Tensor:
    activation = gate_and_up.new_empty(len(gate_and_up), gate_and_up.shape[1] // 2)
    _activate(gate_and_up, weights, activation, weights, backward=False, limit=limit)
    return activation


def activate_backward(
    gate_and_up: Tensor, weights: Tensor, grad: Tensor, limit: float | None = None
) -> Tensor:
    by_weights = torch.empty_like(weights)
    _activate(gate_and_up, weights, grad, by_weights, backward=True, limit=limit)
    return by_weights


@triton.jit
def _accumulate_kernel(
    total: tl.tensor, term: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = place < size
    values = tl.load(total + place, live) + tl.load(term + place, live).to(tl.float32)
    tl.store(total + place, values, live)


def accumulate(total: Tensor, term: Tensor) -> None:
    """torch's own sum of two dtypes isn't vectorised."""
    size = total.numel()
    programs = triton.cdiv(size, _WIDEST_BLOCK)
    _accumulate_kernel[(programs,)](total, term.contiguous(), size, _WIDEST_BLOCK)
