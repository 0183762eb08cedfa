"""The head's steps in Triton. head_torch states what each returns.

The product's kernel takes the statistics of each tile from its fp32 accumulator, so they never
see a rounded logit. For the backward pass it keeps each logit's distance below its tile's
maximum in fp16, which is most exact for the likely tokens, and the gradient overwrites that.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_ESTIMATORS = {"k1": 1, "k2": 2, "k3": 3}


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # Hopper's bulk copies


class Kept(NamedTuple):
    distances: Tensor  # [rows, vocabulary rounded up to whole tiles]
    tiles: Tensor  # [tiles, 3, rows]: m, s and u of each tile
    vocab: int
    dtype: torch.dtype


HOPPER = Tiling(256, 128, 64, 8, 4, tma=True)
AMPERE = Tiling(128, 128, 32, 4, 4)  # within an A40's 99 KiB of shared memory
FLOAT32 = Tiling(64, 128, 32, 4, 2)


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    hidden: tl.tensor, weight: tl.tensor, targets: tl.tensor, distances: tl.tensor,
    tiles: tl.tensor, picked: tl.tensor, rows: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr,
    WIDTH: tl.constexpr, KEEP: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    # Programs that run together share a band of rows and a few weight tiles, which stay in L2.
    BAND: tl.constexpr = 2048 // ROWS
    band, within = tl.program_id(0) // (BAND * TILES), tl.program_id(0) % (BAND * TILES)
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    block, tile = band * BAND + within % height, within // height
    row = block * ROWS + tl.arange(0, ROWS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)

    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        if TMA:
            a = hidden.load([block * ROWS, k])
            b = weight.load([tile * COLUMNS, k])
        else:
            depth = k + tl.arange(0, DEPTH)[None, :]
            a_at = hidden + row[:, None] * WIDTH + depth
            b_at = weight + column[:, None].to(tl.int64) * WIDTH + depth
            a = tl.load(a_at, (row[:, None] < rows) & (depth < WIDTH), 0.0)
            b = tl.load(b_at, (column[:, None] < VOCAB) & (depth < WIDTH), 0.0)
        z = tl.dot(a, b.T, z, input_precision="ieee")

    live = row < rows
    target = tl.load(targets + row, live, -1) - tile * COLUMNS
    here = (target >= 0) & (target < tl.minimum(COLUMNS, VOCAB - tile * COLUMNS))
    is_target = tl.arange(0, COLUMNS)[None, :] == target[:, None]
    tl.store(picked + row, tl.sum(tl.where(is_target, z, 0.0), 1) * scale, here)
    if VOCAB % COLUMNS != 0:  # the last tile's empty tail is no logit of 0
        z = tl.where(column[None, :] < VOCAB, z, -1e30)
    top = tl.max(z, 1)
    z = (z - top[:, None]) * scale
    exp = tl.exp(z)
    at = tiles + tile * 3 * rows + row
    tl.store(at, top * scale, live)
    tl.store(at + rows, tl.sum(exp, 1), live)
    tl.store(at + 2 * rows, tl.sum(exp * z, 1), live)
    if KEEP:
        kept = tl.maximum(z, -6e4).to(distances.dtype.element_ty)
        at_row = distances + row[:, None].to(tl.int64) * (TILES * COLUMNS)
        tl.store(at_row + column[None, :], kept, live[:, None])


@triton.jit(do_not_specialize=["rows", "stride"])
def _merge_kernel(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top = tl.full((ROWS,), -1e30, tl.float32)
    s = tl.zeros((ROWS,), tl.float32)
    u = tl.zeros((ROWS,), tl.float32)
    for first in range(0, COUNT, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        live = (part < COUNT) & (row[None, :] < rows)
        at = parts + part * stride + row[None, :]
        m, part_s = tl.load(at, live, -1e30), tl.load(at + rows, live, 0.0)
        part_u = tl.load(at + 2 * rows, live, 0.0)
        new = tl.maximum(top, tl.max(m, 0))
        below = m - new[None, :]
        u = tl.exp(top - new) * (u + s * (top - new))
        u += tl.sum(tl.exp(below) * (part_u + part_s * below), 0)
        s = tl.exp(top - new) * s + tl.sum(tl.exp(below) * part_s, 0)
        top = new
    tl.store(out + row, top, row < rows)
    tl.store(out + rows + row, s, row < rows)
    tl.store(out + 2 * rows + row, u, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    stats: tl.tensor, reference: tl.tensor, out: tl.tensor, rows: tl.tensor,
    ESTIMATOR: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    m, s = tl.load(stats + row, live, 0.0), tl.load(stats + rows + row, live, 1.0)
    u = tl.load(stats + 2 * rows + row, live, 0.0)
    logprob = (tl.load(stats + 3 * rows + row, live, 0.0) - m) - tl.log(s)
    kl = tl.zeros((ROWS,), tl.float32)
    slope = kl
    if ESTIMATOR != 0:
        d = logprob - tl.load(reference + row, live, 0.0)
        if ESTIMATOR == 1:
            kl = d
            slope += 1.0
        elif ESTIMATOR == 2:
            kl = d * d / 2
            slope = d
        else:
            x = tl.minimum(tl.maximum(-d, -20.0), 20.0)
            # Near 0, where training spends its time, exp(x) - 1 - x would be all rounding.
            series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
            raw = tl.where(tl.abs(x) < 0.1, series, tl.exp(x) - 1 - x)
            kl = tl.minimum(raw, 10.0)
            slope = tl.where(raw > 10.0, 0.0, -(raw + x))
    tl.store(out + row, logprob, live)
    tl.store(out + rows + row, tl.log(s) - u / s, live)
    tl.store(out + 2 * rows + row, kl, live)
    tl.store(out + 3 * rows + row, slope, live)


@triton.jit(do_not_specialize=["rows"])
def _gradient_kernel(
    distances: tl.tensor, gradient: tl.tensor, tiles: tl.tensor, targets: tl.tensor,
    stats: tl.tensor, slopes: tl.tensor, rows: tl.tensor, TILES: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0) % TILES
    row = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < rows
    at = row.to(tl.int64) * (TILES * COLUMNS) + column
    below = tl.load(tiles + tile * 3 * rows + row, live, 0.0) - tl.load(stats + row, live, 0.0)
    s, u = tl.load(stats + rows + row, live, 1.0), tl.load(stats + 2 * rows + row, live, 0.0)
    by_logprob = tl.load(slopes + row, live, 0.0)
    by_entropy = tl.load(slopes + rows + row, live, 0.0)
    z = tl.load(distances + at, live, 0.0).to(tl.float32) + below
    out = tl.exp(z) * ((by_entropy * u / s - by_logprob) / s - by_entropy / s * z)
    out += tl.where(column == tl.load(targets + row, live, -1), by_logprob, 0.0)
    tl.store(gradient + at, out.to(gradient.dtype.element_ty), live)


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _tiling(hidden: Tensor, weight: Tensor) -> Tiling:
    if hidden.dtype == torch.float32:
        return FLOAT32
    aligned = not (hidden.shape[1] % 8 or hidden.data_ptr() % 16 or weight.data_ptr() % 16)
    return HOPPER if aligned and _is_hopper(hidden.device) else AMPERE


def forward(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[Kept | None, Tensor]:
    hidden, weight = hidden.contiguous(), weight.detach().contiguous()
    (rows, width), vocab, t = hidden.shape, len(weight), _tiling(hidden, weight)
    count = triton.cdiv(vocab, t.columns)
    tiles = hidden.new_empty(count, 3, rows, dtype=torch.float32)
    picked = tiles.new_zeros(rows)
    dtype = torch.float16 if hidden.element_size() == 2 else torch.float32
    distances = hidden.new_empty(rows if keep else 1, count * t.columns, dtype=dtype)
    a = TensorDescriptor.from_tensor(hidden, [t.rows, t.depth]) if t.tma else hidden
    b = TensorDescriptor.from_tensor(weight, [t.columns, t.depth]) if t.tma else weight
    _product_kernel[(triton.cdiv(rows, t.rows) * count,)](
        a, b, targets, distances, tiles, picked, rows, 1 / temperature,
        vocab, width, keep, t.tma, t.rows, t.columns, t.depth,
        num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    stats = torch.cat([merge(tiles), picked[None]])
    return Kept(distances, tiles, vocab, hidden.dtype) if keep else None, stats


def merge(parts: Tensor) -> Tensor:
    count, _, rows = parts.shape
    out = parts.new_empty(3, rows)
    _merge_kernel[(triton.cdiv(rows, 16),)](parts, out, rows, parts.stride(0), count, 16, 128)
    return out


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    out, rows = torch.empty_like(stats), stats.shape[1]
    code = 0 if reference is None else _ESTIMATORS[estimator]
    other = stats if reference is None else reference.contiguous()
    _finish_kernel[(triton.cdiv(rows, 256),)](stats, other, out, rows, code, 256)
    return out


def backward(logits: Kept, targets: Tensor, stats: Tensor, slopes: Tensor) -> Tensor:
    gradient = logits.distances.view(logits.dtype)
    (rows, width), count = gradient.shape, len(logits.tiles)
    _gradient_kernel[(triton.cdiv(rows, 16) * count,)](
        logits.distances, gradient, logits.tiles, targets, stats, slopes, rows,
        count, width // count, 16,
    )  # fmt: skip
    return gradient[:, : logits.vocab]
