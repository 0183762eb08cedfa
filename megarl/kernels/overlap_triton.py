"""Kernels that start while the one before them still runs (programmatic dependent launch).

Until `wait` returns, such a kernel must write nothing, and read only what was finished before the
first of its chain began. It must wait even with nothing to do, since the next kernel waits for it
alone. Cards before Hopper launch it in the usual way.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from megarl.kernels import decode_tiles


def overlapping(device: torch.device) -> dict[str, bool]:
    """The arguments of such a launch."""
    overlaps = decode_tiles.card_of(device).overlaps
    return {"OVERLAP": overlaps, "launch_pdl": overlaps}


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Waits for the end of the kernel before."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def release(OVERLAP: tl.constexpr) -> None:
    """Lets the next kernel start, once all programs have come here."""
    if OVERLAP:
        gdc_launch_dependents()
