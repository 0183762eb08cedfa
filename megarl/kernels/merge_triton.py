"""`merge.add_change` for bfloat16, in one pass and in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _add_change_kernel(
    base: tl.tensor, change: tl.tensor, scale: tl.tensor, size: tl.tensor, HASH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It takes the numbers' bits, as int16."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = place < size
    base_bits = tl.load(base + place, live, 0).to(tl.int32)
    change_bits = tl.load(change + place, live, 0).to(tl.int32)
    total = (base_bits << 16).to(tl.float32, bitcast=True)
    total += scale * (change_bits << 16).to(tl.float32, bitcast=True)
    # A GPU's NaN has all its low bits set, and a carry would turn it into 0.
    dither = tl.where(total == total, (base_bits * HASH) & 0xFFFF, 0)
    bits = (total.to(tl.int32, bitcast=True) + dither) >> 16
    tl.store(change + place, bits.to(tl.int16), live)


def add_change(base: Tensor, change: Tensor, scale: float, multiplier: int) -> Tensor:
    """Both are contiguous. Returns `change`, which now holds the sum."""
    size = base.numel()
    _add_change_kernel[(triton.cdiv(size, _BLOCK),)](
        base.view(torch.int16), change.view(torch.int16), float(scale), size, multiplier, _BLOCK
    )
    return change
