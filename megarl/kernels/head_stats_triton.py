"""The head's steps in Triton that read only the rows' statistics, and no logit."""

import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.head_torch import FORWARD_KL, PLAIN_STATS

# The values of `_finish_kernel`'s ESTIMATOR.
_NO_KL = tl.constexpr(0)
_K1 = tl.constexpr(1)
_K2 = tl.constexpr(2)
_K3 = tl.constexpr(3)
_EXACT_KL = tl.constexpr(4)
_FORWARD_KL = tl.constexpr(5)
_SAMPLED_ESTIMATORS = {"k1": _K1, "k2": _K2, "k3": _K3}


@triton.jit(do_not_specialize=["rows", "stride"])
def _merge_kernel(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges COUNT parts of one triple for some rows, PARTS at a time, as an online softmax."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place = tl.program_id(1) * 3 * rows + row
    top = tl.full((ROWS,), -1e30, tl.float32)
    s = tl.zeros((ROWS,), tl.float32)
    u = tl.zeros((ROWS,), tl.float32)
    for first in range(0, COUNT, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        live = (part < COUNT) & (row[None, :] < rows)
        at = parts + part * stride + place[None, :]
        m = tl.load(at, live, -1e30)
        part_s = tl.load(at + rows, live, 0.0)
        part_u = tl.load(at + 2 * rows, live, 0.0)
        new_top = tl.maximum(top, tl.max(m, 0))
        below = m - new_top[None, :]
        u = tl.exp(top - new_top) * (u + s * (top - new_top))
        u += tl.sum(tl.exp(below) * (part_u + part_s * below), 0)
        s = tl.exp(top - new_top) * s + tl.sum(tl.exp(below) * part_s, 0)
        top = new_top
    tl.store(out + place, top, row < rows)
    tl.store(out + rows + place, s, row < rows)
    tl.store(out + 2 * rows + place, u, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    stats: tl.tensor, reference: tl.tensor, out: tl.tensor, rows: tl.tensor,
    ESTIMATOR: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Turns some rows' statistics into log-prob, entropy, KL and the KL's slope."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    at = stats + row
    m = tl.load(at + rows, live, 0.0)
    s = tl.load(at + 2 * rows, live, 1.0)
    u = tl.load(at + 3 * rows, live, 0.0)
    logprob = (tl.load(at, live, 0.0) - m) - tl.log(s)
    kl = tl.zeros((ROWS,), tl.float32)
    slope = kl
    if ESTIMATOR == _EXACT_KL:
        cross_u = tl.load(at + 6 * rows, live, 0.0)
        kl = (u - cross_u) / s
        reference_m = tl.load(at + 7 * rows, live, 0.0)
        kl += reference_m - m
        reference_s = tl.load(at + 8 * rows, live, 1.0)
        kl += tl.log(reference_s) - tl.log(s)
    elif ESTIMATOR == _FORWARD_KL:
        cross_u = tl.load(at + 6 * rows, live, 0.0)
        other_m = tl.load(at + 7 * rows, live, 0.0)
        other_s = tl.load(at + 8 * rows, live, 1.0)
        other_u = tl.load(at + 9 * rows, live, 0.0)
        kl = (other_u - cross_u) / other_s + (m - other_m) + (tl.log(s) - tl.log(other_s))
    elif ESTIMATOR != _NO_KL:
        d = logprob - tl.load(reference + row, live, 0.0)
        if ESTIMATOR == _K1:
            kl = d
            slope += 1.0
        elif ESTIMATOR == _K2:
            kl = d * d / 2
            slope = d
        else:
            x = tl.minimum(tl.maximum(-d, -20.0), 20.0)
            # Near 0, where training spends its time, exp(x) - 1 - x would be all rounding.
            series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
            unclamped = tl.where(tl.abs(x) < 0.1, series, tl.exp(x) - 1 - x)
            kl = tl.minimum(unclamped, 10.0)
            slope = tl.where(unclamped > 10.0, 0.0, -(unclamped + x))
    tl.store(out + row, logprob, live)
    tl.store(out + rows + row, tl.log(s) - u / s, live)
    tl.store(out + 2 * rows + row, kl, live)
    tl.store(out + 3 * rows + row, slope, live)


def merge(parts: Tensor) -> Tensor:
    """`head_torch.merge`."""
    count, stats_per_row, rows = parts.shape
    out = parts.new_empty(stats_per_row, rows)
    block_rows = 16
    grid = (triton.cdiv(rows, block_rows), stats_per_row // 3)
    _merge_kernel[grid](parts, out, rows, parts.stride(0), COUNT=count, ROWS=block_rows, PARTS=128)
    return out


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    """`head_torch.finish`."""
    if reference is not None:
        reference = reference.contiguous()
        kind = _SAMPLED_ESTIMATORS[estimator]
    elif len(stats) > PLAIN_STATS:
        kind = _FORWARD_KL if estimator == FORWARD_KL else _EXACT_KL
    else:
        kind = _NO_KL
    rows = stats.shape[1]
    out = stats.new_empty(4, rows)
    block_rows = 256
    grid = (triton.cdiv(rows, block_rows),)
    _finish_kernel[grid](stats, reference, out, rows, ESTIMATOR=kind.value, ROWS=block_rows)
    return out
