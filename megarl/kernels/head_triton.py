"""The head's steps in Triton. head_torch states what each returns.

The product's kernel takes the statistics of each tile from its fp32 accumulator, so they never
see a rounded logit. For the backward pass it keeps exp(z - anchor), where a row's anchor is about
its target's logit. Up to a factor and the target's entry, that already is the log-prob's gradient,
so no pass over the logits follows. Only an entropy bonus, the exact KL, or a logit too far above
the anchor makes the gradient's kernel rewrite a row.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megarl.kernels.head_stats_triton import finish, merge
from megarl.kernels.head_torch import Factors, Other

__all__ = ["backward", "finish", "forward", "merge"]

# A tile whose maximum is further above the anchor is kept relative to that maximum instead.
_REACH = tl.constexpr(40.0)
_LN2 = tl.constexpr(0.6931471805599453)


class Tiling(NamedTuple):
    """The shape of the logits that one program computes, and its launch settings."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # Hopper's bulk copies


class Tilings(NamedTuple):
    """The tilings for one kind of card or dtype."""

    plain: Tiling
    exact_kl: Tiling  # its second accumulator needs the registers of half the rows


class Kept(NamedTuple):
    """What `backward` needs of a chunk's logits."""

    exps: Tensor  # [rows, vocabulary rounded up to whole tiles]
    differences: Tensor | None  # z - y, likewise. For the forward KL, exp(y - its tile's maximum)
    tiles: Tensor  # [tiles, 3 n, rows]: the triples of each tile
    anchors: Tensor
    targets: Tensor
    vocab: int
    forward_kl: bool


HOPPER = Tilings(Tiling(256, 128, 64, 8, 4, tma=True), Tiling(128, 128, 128, 8, 3, tma=True))
# These fit an A40's shared memory.
AMPERE = Tilings(Tiling(128, 128, 32, 4, 4), Tiling(128, 128, 32, 8, 3))
FLOAT32 = Tilings(Tiling(64, 128, 32, 4, 2), Tiling(64, 128, 32, 8, 2))


@triton.jit
def _tile_product(
    hidden: tl.tensor, weight: tl.tensor, block: tl.tensor, tile: tl.tensor, rows: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 logits of one block of rows and one tile of the vocabulary, untempered."""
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
    """Stores a tile's m, s and u. `bits` holds the terms of u, in base 2."""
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
    OTHER_WIDTH: tl.constexpr, OTHER_SCALE: tl.constexpr, FORWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile of logits, and stores its triples and, with KEEP, its exponentials.

    OTHER_SCALE brings the other logits to the temperature of the own.
    """
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    # Programs that run together share a band of rows and a few weight tiles, which stay in L2.
    BAND: tl.constexpr = 2048 // ROWS
    band = tl.program_id(0) // (BAND * TILES)
    within = tl.program_id(0) % (BAND * TILES)
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    block = band * BAND + within % height
    tile = within // height
    z = _tile_product(hidden, weight, block, tile, rows, VOCAB, WIDTH, TMA, ROWS, COLUMNS, DEPTH)
    if EXACT:
        y = _tile_product(
            other_hidden, other_weight, block, tile, rows,
            VOCAB, OTHER_WIDTH, TMA, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
        if OTHER_SCALE != 1:
            y *= OTHER_SCALE

    row = block * ROWS + tl.arange(0, ROWS)
    live = row < rows
    target = tl.load(targets + row, live, -1) - tile * COLUMNS
    has_target = (target >= 0) & (target < tl.minimum(COLUMNS, VOCAB - tile * COLUMNS))
    if tl.max(has_target.to(tl.int32), 0) > 0:  # most tiles hold no target
        is_target = tl.arange(0, COLUMNS)[None, :] == target[:, None]
        tl.store(picked + row, tl.sum(tl.where(is_target, z, 0.0), 1) * scale, has_target)
    top = tl.max(z, 1)
    m = top * scale
    to_bits = scale / _LN2  # exp2 is a single instruction
    z = (z - top[:, None]) * to_bits
    exp = tl.exp2(z)
    at = tiles + tile * (9 if EXACT else 3) * rows + row
    _store_triple(at, rows, live, m, exp, z)
    place = row[:, None].to(tl.int64) * (TILES * COLUMNS) + tile * COLUMNS
    place += tl.arange(0, COLUMNS)[None, :]
    if FORWARD:
        other_top = tl.max(y, 1)
        other_m = other_top * scale
        y = (y - other_top[:, None]) * to_bits
        other_exp = tl.exp2(y)
        below = z + ((top - other_top) * to_bits)[:, None]
        _store_triple(at + 3 * rows, rows, live, other_m, other_exp, below)
        _store_triple(at + 6 * rows, rows, live, other_m, other_exp, y)
        if KEEP:
            tl.store(differences + place, other_exp.to(differences.dtype.element_ty), live[:, None])
    elif EXACT:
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


@triton.jit
def _log(x: tl.tensor, ON_GPU: tl.constexpr) -> tl.tensor:
    """In one instruction, which the interpreter lacks. `tl.log` would outlast the row's reading."""
    if ON_GPU:
        asm: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(asm, "=f,f", [x], tl.float32, True, 1) * _LN2
    return tl.log(x)


@triton.jit(do_not_specialize=["rows"])
def _gradient_kernel(
    exps: tl.tensor, differences: tl.tensor, tiles: tl.tensor, anchors: tl.tensor,
    targets: tl.tensor, stats: tl.tensor, slopes: tl.tensor, factors: tl.tensor, rows: tl.tensor,
    VOCAB: tl.constexpr, EXACT: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
    FORWARD: tl.constexpr, ON_GPU: tl.constexpr,
) -> None:  # fmt: skip
    """Turns one row of `exps` into the logits' gradient, and stores the factor that it lacks."""
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0)
    start = row.to(tl.int64) * (TILES * COLUMNS)
    at = stats + row
    m = tl.load(at + rows)
    s = tl.load(at + 2 * rows)
    u = tl.load(at + 3 * rows)
    picked = tl.load(at) - m
    anchor = tl.load(anchors + row)
    target = tl.load(targets + row)
    by_logprob = tl.load(slopes + row)
    by_entropy = tl.load(slopes + rows + row)
    by_kl = tl.load(slopes + 2 * rows + row) if EXACT else 0.0

    if (m <= anchor + _REACH) & (by_entropy == 0) & (by_kl == 0):
        # The row already is the gradient, but for the target's entry and a factor.
        total = tl.exp(m - anchor) * s
        entry = (tl.exp(picked) / s - 1) * total
        inside = (target >= 0) & (target < VOCAB)
        tl.store(exps + start + target, entry.to(exps.dtype.element_ty), inside)
        tl.store(factors + row, -by_logprob / total)
    else:
        # Recover each logit from its exponential, and rewrite the whole row.
        constant = by_entropy * u / s - by_logprob
        if FORWARD:
            constant += by_kl
            other_m = tl.load(at + 7 * rows)
            by_other = by_kl / tl.load(at + 8 * rows)
        elif EXACT:
            constant -= by_kl * (u - tl.load(at + 6 * rows)) / s
        for first in range(0, TILES, PARTS):
            tile = first + tl.arange(0, PARTS)[:, None]
            column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            live = tile < TILES
            top = tl.load(tiles + tile * (9 if EXACT else 3) * rows + row, live, 0.0)
            kept = tl.load(exps + start + column, live, 0.0).to(tl.float32)
            lift = tl.where(top <= anchor + _REACH, anchor, top) - m
            z = _log(tl.maximum(kept, 1e-37), ON_GPU) + lift
            z = tl.where(column == target, picked, tl.minimum(z, 0.0))
            by_each = constant - by_entropy * z
            if EXACT and not FORWARD:
                by_each += by_kl * tl.load(differences + start + column, live, 0.0).to(tl.float32)
            out = tl.exp(z) * (1 / s) * by_each + tl.where(column == target, by_logprob, 0.0)
            if FORWARD:
                other_top = tl.load(tiles + (tile * 9 + 6) * rows + row, live, other_m)
                other_exp = tl.load(differences + start + column, live, 0.0).to(tl.float32)
                out -= other_exp * (by_other * tl.exp(other_top - other_m))
            tl.store(exps + start + column, out.to(exps.dtype.element_ty), live)
        tl.store(factors + row, 1.0)


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _choose_tilings(matrices: list[Tensor]) -> Tilings:
    if matrices[0].dtype == torch.float32:
        return FLOAT32
    # Hopper's bulk copies need every row to start at a multiple of 16 bytes.
    aligned = all(matrix.shape[1] % 8 == 0 and matrix.data_ptr() % 16 == 0 for matrix in matrices)
    return HOPPER if aligned and _is_hopper(matrices[0].device) else AMPERE


def _contiguous(factors: Factors) -> Factors:
    return Factors(factors.hidden.detach().contiguous(), factors.weight.detach().contiguous())


def _kernel_inputs(factors: Factors | None, tiling: Tiling) -> tuple[Any, Any]:
    """The hidden states and the weight, in the form that `_tile_product` loads them from."""
    if factors is None:
        return None, None
    if not tiling.tma:
        return factors
    hidden = TensorDescriptor.from_tensor(factors.hidden, [tiling.rows, tiling.depth])
    weight = TensorDescriptor.from_tensor(factors.weight, [tiling.columns, tiling.depth])
    return hidden, weight


def forward(
    own: Factors, other: Other | None, targets: Tensor, temperature: float, keep: bool
) -> tuple[Kept | None, Tensor]:
    """`head_torch.forward`, in bf16 or fp32. fp16 lacks the range for what is kept."""
    exact = other is not None
    forward_kl = other is not None and other.forward_kl
    own = _contiguous(own)
    other_factors = None
    other_width = 0
    other_scale = 1.0
    if other is None:
        tiling = _choose_tilings([*own]).plain
    else:
        other_factors = _contiguous(other.factors)
        other_width = other_factors.weight.shape[1]
        other_scale = temperature / other.temperature
        tiling = _choose_tilings([*own, *other_factors]).exact_kl
    hidden, weight = own
    rows, width = hidden.shape
    vocab = len(weight)
    tile_count = triton.cdiv(vocab, tiling.columns)
    tiles = hidden.new_empty(tile_count, 9 if exact else 3, rows, dtype=torch.float32)
    picked = tiles.new_zeros(rows)

    anchors = None
    exps = None
    differences = None
    if keep:
        # On a shard without the target, any other logit of the row will do as its anchor.
        anchors = torch.linalg.vecdot(hidden, weight[targets % vocab]).float() / temperature
        exps = hidden.new_empty(rows, tile_count * tiling.columns)
        if exact:
            finer_dtype = torch.float16 if hidden.element_size() == 2 else torch.float32
            differences = torch.empty_like(exps, dtype=finer_dtype)

    _product_kernel[(triton.cdiv(rows, tiling.rows) * tile_count,)](
        *_kernel_inputs(own, tiling), *_kernel_inputs(other_factors, tiling),
        targets, anchors, exps, differences, tiles, picked, rows, 1 / temperature,
        vocab, width, keep, exact, tiling.tma, tiling.rows, tiling.columns, tiling.depth,
        other_width, other_scale, forward_kl, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    stats = torch.cat([picked[None], merge(tiles)])
    if exps is None or anchors is None:
        return None, stats
    return Kept(exps, differences, tiles, anchors, targets, vocab, forward_kl), stats


def backward(kept: Kept, stats: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """`head_torch.backward`."""
    rows, padded_vocab = kept.exps.shape
    factors = stats.new_empty(rows, 1)
    _gradient_kernel[(rows,)](
        kept.exps, kept.differences, kept.tiles, kept.anchors, kept.targets, stats, slopes, factors,
        rows, VOCAB=kept.vocab, EXACT=kept.differences is not None,
        COLUMNS=padded_vocab // len(kept.tiles), PARTS=32, FORWARD=kept.forward_kl,
        ON_GPU=stats.is_cuda, num_warps=8,
    )  # fmt: skip
    return kept.exps[:, : kept.vocab], factors
