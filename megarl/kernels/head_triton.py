"""The head's steps in Triton. head_torch states what each returns.

The product's kernel takes the statistics of each tile from its fp32 accumulator, so they never
see a rounded logit. For the backward pass it keeps exp(z - anchor), where a row's anchor is about
its target's logit. Up to a factor and the target's entry, that already is the log-prob's gradient,
so no pass over the logits follows. Only an entropy bonus, the exact KL, or a logit too far above
the anchor makes the gradient's kernel rewrite a row.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megarl.kernels.head_torch import Factors

_ESTIMATORS = {"k1": 1, "k2": 2, "k3": 3}
_EXACT = 4
# A tile whose maximum is further above the anchor is kept relative to that maximum instead.
_REACH = tl.constexpr(40.0)
_LN2 = tl.constexpr(0.6931471805599453)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # Hopper's bulk copies


class Kept(NamedTuple):
    exps: Tensor  # [rows, vocabulary rounded up to whole tiles]
    differences: Tensor | None  # z - y, likewise
    tiles: Tensor  # [tiles, 3 n, rows]: the triples of each tile
    anchors: Tensor
    targets: Tensor
    vocab: int


# Without and with the exact KL, whose second accumulator needs the registers of half the rows.
HOPPER = Tiling(256, 128, 64, 8, 4, tma=True), Tiling(128, 128, 64, 8, 4, tma=True)
AMPERE = Tiling(128, 128, 32, 4, 4), Tiling(128, 128, 32, 8, 3)  # within an A40's shared memory
FLOAT32 = Tiling(64, 128, 32, 4, 2), Tiling(64, 128, 32, 8, 2)


@triton.jit
def _tile_product(
    hidden: tl.tensor, weight: tl.tensor, block: tl.tensor, tile: tl.tensor, rows: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        if TMA:
            a = hidden.load([block * ROWS, k])
            b = weight.load([tile * COLUMNS, k])
        else:
            depth = k + tl.arange(0, DEPTH)[None, :]
            b_at = weight + column[:, None].to(tl.int64) * WIDTH + depth
            a = tl.load(hidden + row * WIDTH + depth, (row < rows) & (depth < WIDTH), 0.0)
            b = tl.load(b_at, (column[:, None] < VOCAB) & (depth < WIDTH), 0.0)
        z = tl.dot(a, b.T, z, input_precision="ieee")
    if VOCAB % COLUMNS != 0:  # the last tile's empty tail is no logit of 0
        z = tl.where(column[None, :] < VOCAB, z, -1e30)
    return z


@triton.jit
def _store_triple(
    at: tl.tensor, rows: tl.tensor, live: tl.tensor, m: tl.tensor, exp: tl.tensor, bits: tl.tensor
) -> None:
    tl.store(at, m, live)
    tl.store(at + rows, tl.sum(exp, 1), live)
    tl.store(at + 2 * rows, tl.sum(exp * bits, 1) * _LN2, live)


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    hidden: tl.tensor, weight: tl.tensor, other_hidden: tl.tensor, other_weight: tl.tensor,
    targets: tl.tensor, anchors: tl.tensor, exps: tl.tensor, differences: tl.tensor,
    tiles: tl.tensor, picked: tl.tensor, rows: tl.tensor, scale: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, KEEP: tl.constexpr, EXACT: tl.constexpr,
    TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    # Programs that run together share a band of rows and a few weight tiles, which stay in L2.
    BAND: tl.constexpr = 2048 // ROWS
    band, within = tl.program_id(0) // (BAND * TILES), tl.program_id(0) % (BAND * TILES)
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    block, tile = band * BAND + within % height, within // height
    z = _tile_product(hidden, weight, block, tile, rows, VOCAB, WIDTH, TMA, ROWS, COLUMNS, DEPTH)
    if EXACT:
        y = _tile_product(
            other_hidden, other_weight, block, tile, rows, VOCAB, WIDTH, TMA, ROWS, COLUMNS, DEPTH
        )

    row = block * ROWS + tl.arange(0, ROWS)
    live = row < rows
    target = tl.load(targets + row, live, -1) - tile * COLUMNS
    here = (target >= 0) & (target < tl.minimum(COLUMNS, VOCAB - tile * COLUMNS))
    if tl.max(here.to(tl.int32), 0) > 0:  # most tiles hold no target
        is_target = tl.arange(0, COLUMNS)[None, :] == target[:, None]
        tl.store(picked + row, tl.sum(tl.where(is_target, z, 0.0), 1) * scale, here)
    top = tl.max(z, 1)
    m = top * scale
    to_bits = scale / _LN2  # exp2 is a single instruction
    z = (z - top[:, None]) * to_bits
    exp = tl.exp2(z)
    at = tiles + tile * (9 if EXACT else 3) * rows + row
    _store_triple(at, rows, live, m, exp, z)
    place = row[:, None].to(tl.int64) * (TILES * COLUMNS) + tile * COLUMNS
    place += tl.arange(0, COLUMNS)[None, :]
    if EXACT:
        below = (y - top[:, None]) * to_bits
        _store_triple(at + 3 * rows, rows, live, m, exp, below)
        if KEEP:
            difference = tl.minimum(tl.maximum((z - below) * _LN2, -6e4), 6e4)
            tl.store(
                differences + place, difference.to(differences.dtype.element_ty), live[:, None]
            )
        other_top = tl.max(y, 1)
        y = (y - other_top[:, None]) * to_bits
        _store_triple(at + 6 * rows, rows, live, other_top * scale, tl.exp2(y), y)
    if KEEP:
        anchor = tl.load(anchors + row, live, 0.0)
        lift = tl.exp(tl.where(m <= anchor + _REACH, m - anchor, 0.0))
        tl.store(exps + place, (exp * lift[:, None]).to(exps.dtype.element_ty), live[:, None])


@triton.jit(do_not_specialize=["rows", "stride"])
def _merge_kernel(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place = tl.program_id(1) * 3 * rows + row
    top = tl.full((ROWS,), -1e30, tl.float32)
    s = tl.zeros((ROWS,), tl.float32)
    u = tl.zeros((ROWS,), tl.float32)
    for first in range(0, COUNT, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        live = (part < COUNT) & (row[None, :] < rows)
        at = parts + part * stride + place[None, :]
        m, part_s = tl.load(at, live, -1e30), tl.load(at + rows, live, 0.0)
        part_u = tl.load(at + 2 * rows, live, 0.0)
        new = tl.maximum(top, tl.max(m, 0))
        below = m - new[None, :]
        u = tl.exp(top - new) * (u + s * (top - new))
        u += tl.sum(tl.exp(below) * (part_u + part_s * below), 0)
        s = tl.exp(top - new) * s + tl.sum(tl.exp(below) * part_s, 0)
        top = new
    tl.store(out + place, top, row < rows)
    tl.store(out + rows + place, s, row < rows)
    tl.store(out + 2 * rows + place, u, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    stats: tl.tensor, reference: tl.tensor, out: tl.tensor, rows: tl.tensor,
    ESTIMATOR: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, at = row < rows, stats + row
    m, s = tl.load(at + rows, live, 0.0), tl.load(at + 2 * rows, live, 1.0)
    u = tl.load(at + 3 * rows, live, 0.0)
    logprob = (tl.load(at, live, 0.0) - m) - tl.log(s)
    kl = tl.zeros((ROWS,), tl.float32)
    slope = kl
    if ESTIMATOR == 4:
        kl = (u - tl.load(at + 6 * rows, live, 0.0)) / s + (tl.load(at + 7 * rows, live, 0.0) - m)
        kl += tl.log(tl.load(at + 8 * rows, live, 1.0)) - tl.log(s)
    elif ESTIMATOR != 0:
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
    exps: tl.tensor, differences: tl.tensor, tiles: tl.tensor, anchors: tl.tensor,
    targets: tl.tensor, stats: tl.tensor, slopes: tl.tensor, factors: tl.tensor, rows: tl.tensor,
    VOCAB: tl.constexpr, EXACT: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0)
    start, at = row.to(tl.int64) * (TILES * COLUMNS), stats + row
    m, s, u = tl.load(at + rows), tl.load(at + 2 * rows), tl.load(at + 3 * rows)
    picked, anchor, target = tl.load(at) - m, tl.load(anchors + row), tl.load(targets + row)
    by_logprob, by_entropy = tl.load(slopes + row), tl.load(slopes + rows + row)
    by_kl = tl.load(slopes + 2 * rows + row) if EXACT else 0.0

    if (m <= anchor + _REACH) & (by_entropy == 0) & (by_kl == 0):
        total = tl.exp(m - anchor) * s
        entry = (tl.exp(picked) / s - 1) * total
        inside = (target >= 0) & (target < VOCAB)
        tl.store(exps + start + target, entry.to(exps.dtype.element_ty), inside)
        tl.store(factors + row, -by_logprob / total)
    else:
        constant = by_entropy * u / s - by_logprob
        if EXACT:
            constant -= by_kl * (u - tl.load(at + 6 * rows)) / s
        for first in range(0, TILES, PARTS):
            tile = first + tl.arange(0, PARTS)[:, None]
            column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            live = tile < TILES
            top = tl.load(tiles + tile * (9 if EXACT else 3) * rows + row, live, 0.0)
            kept = tl.load(exps + start + column, live, 0.0).to(tl.float32)
            z = tl.log(tl.maximum(kept, 1e-37)) + (
                tl.where(top <= anchor + _REACH, anchor, top) - m
            )
            z = tl.where(column == target, picked, tl.minimum(z, 0.0))
            by_each = constant - by_entropy * z
            if EXACT:
                by_each += by_kl * tl.load(differences + start + column, live, 0.0).to(tl.float32)
            out = tl.exp(z) / s * by_each + tl.where(column == target, by_logprob, 0.0)
            tl.store(exps + start + column, out.to(exps.dtype.element_ty), live)
        tl.store(factors + row, 1.0)


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _tilings(*matrices: Tensor) -> tuple[Tiling, Tiling]:
    if matrices[0].dtype == torch.float32:
        return FLOAT32
    aligned = not any(x.shape[1] % 8 or x.data_ptr() % 16 for x in matrices)
    return HOPPER if aligned and _is_hopper(matrices[0].device) else AMPERE


def forward(
    own: Factors, other: Factors | None, targets: Tensor, temperature: float, keep: bool
) -> tuple[Kept | None, Tensor]:
    """bf16 or fp32: fp16 lacks the range for what is kept."""
    matrices = [x.detach().contiguous() for x in (*own, *(other or ()))]
    (hidden, weight), exact = matrices[:2], other is not None
    (rows, width), vocab, t = hidden.shape, len(weight), _tilings(*matrices)[exact]
    count = triton.cdiv(vocab, t.columns)
    tiles = hidden.new_empty(count, 9 if exact else 3, rows, dtype=torch.float32)
    picked = tiles.new_zeros(rows)
    anchors = exps = differences = None
    if keep:  # on a shard without the target, any other logit of the row will do
        anchors = torch.linalg.vecdot(hidden, weight[targets % vocab]).float() / temperature
        exps = hidden.new_empty(rows, count * t.columns)
        if exact:
            finer = torch.float16 if hidden.element_size() == 2 else torch.float32
            differences = torch.empty_like(exps, dtype=finer)
    inputs = [
        TensorDescriptor.from_tensor(x, [height, t.depth]) if t.tma else x
        for x, height in zip(matrices, [t.rows, t.columns] * 2, strict=False)
    ]
    _product_kernel[(triton.cdiv(rows, t.rows) * count,)](
        *(inputs if exact else [*inputs, None, None]),
        targets, anchors, exps, differences, tiles, picked, rows, 1 / temperature,
        vocab, width, keep, exact, t.tma, t.rows, t.columns, t.depth,
        num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    stats = torch.cat([picked[None], merge(tiles)])
    if exps is None or anchors is None:
        return None, stats
    return Kept(exps, differences, tiles, anchors, targets, vocab), stats


def merge(parts: Tensor) -> Tensor:
    (count, height, rows), out = parts.shape, parts.new_empty(parts.shape[1:])
    grid = (triton.cdiv(rows, 16), height // 3)
    _merge_kernel[grid](parts, out, rows, parts.stride(0), count, 16, 128)
    return out


def finish(stats: Tensor, reference: Tensor | None, estimator: str) -> Tensor:
    rows, code = stats.shape[1], _EXACT if len(stats) > 4 else 0
    if reference is not None:
        reference, code = reference.contiguous(), _ESTIMATORS[estimator]
    out = stats.new_empty(4, rows)
    _finish_kernel[(triton.cdiv(rows, 256),)](stats, reference, out, rows, code, 256)
    return out


def backward(kept: Kept, stats: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    (rows, width), factors = kept.exps.shape, stats.new_empty(len(kept.exps), 1)
    _gradient_kernel[(rows,)](
        kept.exps, kept.differences, kept.tiles, kept.anchors, kept.targets, stats, slopes, factors,
        rows, kept.vocab, kept.differences is not None, width // len(kept.tiles), 32,
        num_warps=8,
    )  # fmt: skip
    return kept.exps[:, : kept.vocab], factors
