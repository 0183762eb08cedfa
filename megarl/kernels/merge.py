"""A frozen matrix plus an adapter's change, rounded so that a small change survives.

A bfloat16 weight lies exactly on its type's grid, so rounding to the nearest would drop every
change below half a step, which is most of what RL learns. Here each weight rounds at a threshold of
its own, so that on average the whole change is kept. The threshold is a hash of the weight's bits:
it needs no memory, and is the same in every layout, engine and export.
"""

import torch
from torch import Tensor

HASH = 40503  # 2**16 over the golden ratio, which spreads neighbouring values evenly


def add_change(base: Tensor, change: Tensor, scale: float) -> Tensor:
    """base + scale * change, in their type. It may overwrite `change`."""
    if base.dtype != torch.bfloat16:
        return torch.add(base, change, alpha=scale)
    if base.is_cuda:
        from megarl.kernels import merge_triton

        return merge_triton.add_change(base.contiguous(), change.contiguous(), scale, HASH)
    dither = base.view(torch.int16).int().mul_(HASH).bitwise_and_(0xFFFF)
    total = base.float().add_(change, alpha=scale)
    # A bfloat16 is the upper half of a float32, into which the dither may carry. A NaN needs no
    # guard as in the kernel: a CPU's keeps the empty lower half that it had as a bfloat16.
    bits = total.view(torch.int32).add_(dither).bitwise_right_shift_(16)
    return bits.short().view(torch.bfloat16)


def add_low_rank(base: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
    """`add_change` with the change b @ a, which a GPU never writes to its memory."""
    if base.is_cuda and base.dtype == torch.bfloat16:
        from megarl.kernels import merge_triton

        factors = base.contiguous(), b.contiguous(), a.contiguous()
        return merge_triton.add_low_rank(*factors, scale, HASH)
    return add_change(base, b @ a, scale)
