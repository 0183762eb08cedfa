"""The products of a decoding step with few rows, with the work around each fused into it.

A program takes a few rows of the weight, in full. Its warps each take a slice of the inputs and
add their sums at the end, so no program waits for another, and a result repeats exactly.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels import decode_tiles
from megarl.kernels.decode_heads_triton import (
    empty_queries,
    layout,
    rotation,
    split_heads,
    store_head,
)
from megarl.kernels.decode_tiles import Tiles, choose_tiles, padded_outputs, padded_rows
from megarl.kernels.decode_torch import Heads, Projection, Stream
from megarl.kernels.overlap_triton import overlapping, release, wait


@triton.jit
def _product(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, output: tl.tensor,
    live: tl.tensor, rows: tl.tensor, eps: tl.tensor, INPUTS: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x`, normed if there is a `norm`, times the weight's rows `output`: [ROWS, outputs]."""
    row = tl.arange(0, ROWS)
    if norm is not None:
        part = tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
        parts = tl.load(squares + part * rows + row, (part < PARTS) & (row < rows), 0.0)
        scale = tl.rsqrt(tl.sum(parts, 0) / INPUTS + eps)

    # Triton gives each warp one product of a batch. The weight is its left side, because the
    # tensor cores take 16 rows there and only 8 columns on the right.
    SLICE: tl.constexpr = DEPTH // WARPS
    first = tl.arange(0, WARPS)[:, None, None] * SLICE
    across = first + tl.arange(0, SLICE)[None, None, :]
    down = first + tl.arange(0, SLICE)[None, :, None]
    weights = weight + output[None, :, None] * INPUTS + across
    inputs = x + row[None, None, :] * INPUTS + down
    total = tl.zeros((WARPS, output.shape[0], ROWS), tl.float32)
    for start in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
        left = tl.load(weights + start, live[None, :, None] & (across < INPUTS - start), 0.0)
        right = tl.load(inputs + start, (row < rows)[None, None, :] & (down < INPUTS - start), 0.0)
        if norm is not None:
            gain = tl.load(norm + start + down, down < INPUTS - start, 0.0).to(tl.float32)
            right = (right.to(tl.float32) * scale[None, None, :] * gain).to(left.dtype)
        total = tl.dot(left, right, total, input_precision="ieee")
    return tl.trans(tl.sum(total, 0))


@triton.jit
def _paired(first: tl.tensor, DISTANCE: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """PAIRS indices from `first` on, each followed by the one that is DISTANCE further."""
    index = tl.arange(0, 2 * PAIRS)
    return first + index // 2 + index % 2 * DISTANCE


@triton.jit
def _halves(pairs: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and second of each pair of columns, rounded as the pointer `like` would be."""
    pairs = pairs.to(like.dtype.element_ty).to(tl.float32)
    return tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))


@triton.jit(do_not_specialize=["rows"])
def _heads_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    cos_sin: tl.tensor, cache: tl.tensor, slots: tl.tensor, queries: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Projects some pairs of one head's channels, rotates them, and stores them."""
    HALF: tl.constexpr = SIZE // 2
    PAIRS: tl.constexpr = OUTPUTS // 2
    head = tl.program_id(0) // (HALF // PAIRS)
    first = tl.program_id(0) % (HALF // PAIRS) * PAIRS
    output = _paired(head * SIZE + first, HALF, PAIRS)
    offset = tl.load(bias + output).to(tl.float32) if bias is not None else 0.0
    wait(OVERLAP)
    release(OVERLAP)
    row = tl.arange(0, ROWS)[:, None]
    channel = first + tl.arange(0, PAIRS)[None, :]
    cos, sin, slot = rotation(cos_sin, slots, row, rows, channel, SIZE)
    projected = _product(
        x, squares, norm, weight, output, output >= 0, rows, eps,
        INPUTS, PARTS, ROWS, DEPTH, STAGES, WARPS,
    )  # fmt: skip
    a, b = _halves(projected + offset, x)
    store_head(
        a, b, cos, sin, slot, queries, cache, head, row, rows, channel,
        HEADS, KV_HEADS, SIZE, BLOCK_TOKENS, BLOCK_STRIDE, HEAD_STRIDE, TOKEN_STRIDE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _gated_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    WARPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes some columns of silu(gate) * up."""
    PAIRS: tl.constexpr = OUTPUTS // 2
    first = tl.program_id(0) * PAIRS
    output = _paired(first, WIDTH, PAIRS)
    live = _paired(first, 0, PAIRS) < WIDTH
    wait(OVERLAP)
    projected = _product(
        x, squares, norm, weight, output, live, rows, eps,
        INPUTS, PARTS, ROWS, DEPTH, STAGES, WARPS,
    )  # fmt: skip
    release(OVERLAP)
    gate, up = _halves(projected, x)
    row = tl.arange(0, ROWS)[:, None]
    column = first + tl.arange(0, PAIRS)[None, :]
    stored = (row < rows) & (column < WIDTH)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, stored)


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    stream: tl.tensor, out: tl.tensor, out_squares: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    WARPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes some columns of a projection. With a `stream`, it adds that and sums the squares."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, PADDED)
    live = (tl.arange(0, PADDED) < OUTPUTS) & (output < WIDTH)
    wait(OVERLAP)
    row = tl.arange(0, ROWS)
    place = row[:, None] * WIDTH + output
    stored = (row < rows)[:, None] & live
    offset = tl.load(bias + output, live, 0.0).to(tl.float32) if bias is not None else 0.0
    if stream is not None:
        before = tl.load(stream + place, stored, 0.0).to(tl.float32)
    result = _product(
        x, squares, norm, weight, output, live, rows, eps,
        INPUTS, PARTS, ROWS, DEPTH, STAGES, WARPS,
    )  # fmt: skip
    release(OVERLAP)
    if stream is None:
        result += offset
    else:
        dtype = x.dtype.element_ty
        result = (result.to(dtype).to(tl.float32) + offset).to(dtype).to(tl.float32)
        result = (before + result).to(dtype).to(tl.float32)
        tl.store(
            out_squares + tl.program_id(0) * rows + row, tl.sum(result * result, 1), row < rows
        )
    tl.store(out + place, result, stored)


def attention_inputs(
    stream: Stream, qkv: Projection, heads: Heads, tiles: Tiles | None = None
) -> Tensor:
    """`decode_torch.attention_inputs`. A head's size must be a power of two."""
    x, squares = stream
    size = heads.cos_sin.shape[1]
    has_norms = heads.query_norm is not None
    tiles = tiles or _tiles(qkv, x, ragged=has_norms)
    if has_norms:  # they need whole heads, which are too few to fill the GPU with a product
        projected, _ = _linear(x, squares, qkv, None, tiles)
        return split_heads(projected, heads, qkv.eps)
    tiles = tiles._replace(outputs=min(tiles.outputs, size))
    queries = empty_queries(heads, len(qkv.weight))
    _heads_kernel[(len(qkv.weight) // tiles.outputs,)](
        x, squares, qkv.norm, qkv.weight, qkv.bias, heads.cos_sin, heads.cache, heads.slots,
        queries, qkv.eps, **layout(queries, heads.cache), **_options(x, squares, tiles),
    )  # fmt: skip
    return queries


def gated(stream: Stream, gate_up: Projection, tiles: Tiles | None = None) -> Tensor:
    """`decode_torch.gated`, of a projection with no bias."""
    x, squares = stream
    tiles = tiles or _tiles(gate_up, x)
    width = len(gate_up.weight) // 2
    out = x.new_empty(len(x), width)
    _gated_kernel[(triton.cdiv(2 * width, tiles.outputs),)](
        x, squares, gate_up.norm, gate_up.weight, out, gate_up.eps, WIDTH=width,
        **_options(x, squares, tiles),
    )  # fmt: skip
    return out


def add_to_stream(
    stream: Stream, x: Tensor, projection: Projection, tiles: Tiles | None = None
) -> Stream:
    """`decode_torch.add_to_stream`."""
    tiles = tiles or _tiles(projection, x, ragged=True)
    return Stream(*_linear(x, None, projection, stream.values, tiles))


def _linear(
    x: Tensor, squares: Tensor | None, projection: Projection, stream: Tensor | None, tiles: Tiles
) -> tuple[Tensor, Tensor]:
    """The output, and its sums of squares, which are filled only with a `stream`."""
    weight, bias, norm, eps = projection
    programs = triton.cdiv(len(weight), tiles.outputs)
    out = x.new_empty(len(x), len(weight))
    out_squares = x.new_empty(programs, len(x), dtype=torch.float32)
    _linear_kernel[(programs,)](
        x, squares, norm, weight, bias, stream, out, out_squares, eps, WIDTH=len(weight),
        PADDED=padded_outputs(tiles.outputs), **_options(x, squares, tiles),
    )  # fmt: skip
    return out, out_squares


def _tiles(projection: Projection, x: Tensor, ragged: bool = False) -> Tiles:
    return choose_tiles(projection.weight.shape, len(x), decode_tiles.card_of(x.device), ragged)


def _options(x: Tensor, squares: Tensor | None, tiles: Tiles) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    return {
        "rows": len(x),
        "INPUTS": x.shape[1],
        "PARTS": 0 if squares is None else len(squares),
        "ROWS": padded_rows(len(x)),
        "OUTPUTS": tiles.outputs,
        "DEPTH": tiles.depth,
        "STAGES": tiles.stages,
        "WARPS": tiles.warps,
        "num_warps": tiles.warps,
        **overlapping(x.device),
    }
