"""The products of a decoding step, in the model's precision or in FP8.

Most have too few outputs to fill a GPU, so programs also divide the inputs. Each stores its term,
and the next kernel adds those up. So no program waits for another, and a result repeats exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels import decode_tiles
from megarl.kernels.decode_tiles import Tiles, choose_tiles
from megarl.kernels.decode_torch import Linear, Rows
from megarl.kernels.overlap_triton import overlapping, release, wait


@triton.jit
def _tile(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    at = matrix + row[:, None] * INPUTS + column[None, :]
    return tl.load(at, live[:, None] & (column < INPUTS)[None, :], 0.0)


@triton.jit(do_not_specialize=["rows"])
def _project_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile of one term, or with GATED one tile of silu(gate) * up."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    term = tl.program_id(2)
    live = output < WIDTH
    release(OVERLAP)  # the next kernel is small, and this gains a microsecond
    wait(OVERLAP)

    # The weight is the left side, because the tensor cores take fewer columns than rows.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    up = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(term * SPAN, tl.minimum((term + 1) * SPAN, INPUTS), DEPTH):
        column = start + tl.arange(0, DEPTH)
        right = _tile(x, row, row < rows, column, INPUTS).T
        left = _tile(weight, output, live, column, INPUTS)
        total = tl.dot(left, right, total, input_precision="ieee")
        if GATED:
            left = _tile(weight, WIDTH + output, live, column, INPUTS)
            up = tl.dot(left, right, up, input_precision="ieee")

    if scales is not None:
        x_scale = tl.load(x_scales + row, row < rows)[None, :]
        total *= tl.load(scales + output, live)[:, None] * x_scale
        if GATED:
            up *= tl.load(scales + WIDTH + output, live)[:, None] * x_scale
    if bias is not None:
        total += tl.where(term == 0, tl.load(bias + output, live), 0.0)[:, None]
    if GATED:
        gate = total.to(out.dtype.element_ty).to(tl.float32)
        total = gate * tl.sigmoid(gate) * up.to(out.dtype.element_ty)
    place = (term * rows + row)[None, :] * WIDTH + output[:, None]
    tl.store(out + place, total, (row < rows)[None, :] & live[:, None])


def project(x: Rows, linear: Linear, tiles: Tiles | None = None) -> Tensor:
    """`decode_torch.project`."""
    rows, inputs = x.values.shape
    tiles = tiles or _tiles(x, linear, is_gated=False)
    terms = triton.cdiv(inputs, tiles.span)
    out = x.values.new_empty(terms, rows, len(linear.weight), dtype=torch.float32)
    _launch(x, linear, out, tiles, is_gated=False)
    return out


def gated(x: Rows, gate_up: Linear, dtype: torch.dtype, tiles: Tiles | None = None) -> Tensor:
    """`decode_torch.gated`."""
    out = x.values.new_empty(1, len(x.values), len(gate_up.weight) // 2, dtype=dtype)
    _launch(x, gate_up, out, tiles or _tiles(x, gate_up, is_gated=True), is_gated=True)
    return out[0]


def _tiles(x: Rows, linear: Linear, is_gated: bool) -> Tiles:
    card = decode_tiles.card_of(x.values.device)
    return choose_tiles(linear.weight, len(x.values), card, is_gated)


def _launch(x: Rows, linear: Linear, out: Tensor, tiles: Tiles, is_gated: bool) -> None:
    terms, rows, width = out.shape
    programs = triton.cdiv(rows, tiles.rows), triton.cdiv(width, tiles.outputs), terms
    _project_kernel[programs](
        *x, *linear, out, rows, width, x.values.shape[1], tiles.span, is_gated, tiles.rows,
        tiles.outputs, tiles.depth, num_stages=tiles.stages, num_warps=tiles.warps,
        **overlapping(out.device),
    )  # fmt: skip
