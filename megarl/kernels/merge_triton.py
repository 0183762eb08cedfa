"""`merge`'s functions for bfloat16, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_ROWS = tl.constexpr(64)
_COLUMNS = tl.constexpr(128)
_DEPTH = tl.constexpr(32)


@triton.jit
def _add(
    base_bits: tl.tensor, change: tl.tensor, scale: tl.tensor, HASH: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """The bits of the rounded sum. Bits are int16, and `change` is float32."""
    base_bits = base_bits.to(tl.int32)
    total = (base_bits << 16).to(tl.float32, bitcast=True) + scale * change
    # A GPU's NaN has all its low bits set, and a carry would turn it into 0.
    dither = tl.where(total == total, (base_bits * HASH) & 0xFFFF, 0)
    return ((total.to(tl.int32, bitcast=True) + dither) >> 16).to(tl.int16)


@triton.jit
def _add_change_kernel(
    base: tl.tensor, change: tl.tensor, scale: tl.tensor, size: tl.tensor, HASH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It takes the numbers' bits."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = place < size
    change_bits = tl.load(change + place, live, 0).to(tl.int32)
    widened = (change_bits << 16).to(tl.float32, bitcast=True)
    tl.store(change + place, _add(tl.load(base + place, live, 0), widened, scale, HASH), live)


@triton.jit
def _add_low_rank_kernel(
    base: tl.tensor, b: tl.tensor, a: tl.tensor, out: tl.tensor, scale: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, HASH: tl.constexpr,
) -> None:  # fmt: skip
    """Merges one tile of one matrix of a stack. `base` and `out` are bits."""
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    row = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)[:, None]
    matrix = tl.program_id(2).to(tl.int64)
    place = (matrix * HEIGHT + row) * WIDTH + column
    live = (row < HEIGHT) & (column < WIDTH)
    base_bits = tl.load(base + place, live, 0)
    b += (matrix * HEIGHT + row) * RANK
    a += matrix * RANK * WIDTH + column
    change = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, RANK, _DEPTH):
        across = first + tl.arange(0, _DEPTH)[None, :]
        down = first + tl.arange(0, _DEPTH)[:, None]
        of_b = tl.load(b + across, (row < HEIGHT) & (across < RANK), 0)
        of_a = tl.load(a + down * WIDTH, (down < RANK) & (column < WIDTH), 0)
        change = tl.dot(of_b, of_a, change)
    rounded = change.to(b.dtype.element_ty).to(tl.float32)  # as `b @ a` would be
    tl.store(out + place, _add(base_bits, rounded, scale, HASH), live)


def add_change(base: Tensor, change: Tensor, scale: float, multiplier: int) -> Tensor:
    """Both are contiguous. Returns `change`, which now holds the sum."""
    size = base.numel()
    _add_change_kernel[(triton.cdiv(size, _BLOCK),)](
        base.view(torch.int16), change.view(torch.int16), float(scale), size, multiplier, _BLOCK
    )
    return change


def add_low_rank(base: Tensor, b: Tensor, a: Tensor, scale: float, multiplier: int) -> Tensor:
    """All three are contiguous."""
    *stack, height, width = base.shape
    out = torch.empty_like(base)
    grid = triton.cdiv(width, _COLUMNS.value), triton.cdiv(height, _ROWS.value), *stack
    _add_low_rank_kernel[grid](
        base.view(torch.int16), b, a, out.view(torch.int16), float(scale), height, width,
        b.shape[-1], multiplier,
    )  # fmt: skip
    return out
