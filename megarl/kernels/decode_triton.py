"""The products of a decoding step with few rows, with the work around each fused into it.

A program takes a few rows of the weight, in full. Its warps each take a slice of the inputs and
add their sums at the end, so no program waits for another, and a result repeats exactly.

From Hopper on, a kernel may start while the one before it still runs (programmatic dependent
launch). Until `_begin` returns, it must write nothing, and read nothing but weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from megarl.kernels.decode_tiles import Tiles, card_of, choose_tiles, padded_outputs, padded_rows
from megarl.kernels.decode_torch import Heads, Projection, Stream

_VARYING = ["rows", "prefetch", "early"]  # which must not make Triton compile again


@triton.jit
def _prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Has the L2 cache fetch `count` numbers from each `start`. Both are multiples of 16 bytes."""
    size = count * (start.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        " mov.b32 $0, 0;",
        "=r,l,r", [start, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _begin(
    norm: tl.tensor, weight: tl.tensor, output: tl.tensor, live: tl.tensor, prefetch: tl.tensor,
    early: tl.tensor, INPUTS: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Prefetches the start of the weight's rows `output`, and waits for the kernel before."""
    if OVERLAP:
        if norm is not None:
            _prefetch(norm, tl.where(tl.program_id(0) == 0, INPUTS, 0))
        # A piece for each thread, since threads that share one would each ask for it.
        PIECES: tl.constexpr = max(32 * WARPS // output.shape[0], 1)
        length = prefetch // (8 * PIECES) * 8
        start = weight + output[:, None] * INPUTS + tl.arange(0, PIECES)[None, :] * length
        _prefetch(start, tl.where(live[:, None], length, 0))
        gdc_wait()
        if early:
            gdc_launch_dependents()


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


@triton.jit(do_not_specialize=_VARYING)
def _heads_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    cos_sin: tl.tensor, cache: tl.tensor, slots: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, queries: tl.tensor, eps: tl.tensor, rows: tl.tensor, prefetch: tl.tensor,
    early: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Projects some pairs of one head's channels, rotates them, and stores them.

    With no `weight`, `x` is projected already, and a program takes a whole head and norms it.
    It never lets the next kernel start early: that is vLLM's, and may not wait.
    """
    HALF: tl.constexpr = SIZE // 2
    PAIRS: tl.constexpr = OUTPUTS // 2
    head = tl.program_id(0) // (HALF // PAIRS)
    first = tl.program_id(0) % (HALF // PAIRS) * PAIRS
    output = _paired(head * SIZE + first, HALF, PAIRS)
    if weight is not None:
        _begin(norm, weight, output, output >= 0, prefetch, 0, INPUTS, WARPS, OVERLAP)
    elif OVERLAP:
        gdc_wait()

    row = tl.arange(0, ROWS)[:, None]
    channel = first + tl.arange(0, PAIRS)[None, :]
    slot = tl.load(slots + row, row < rows, -1)
    cos = tl.load(cos_sin + row * SIZE + channel, row < rows)
    sin = tl.load(cos_sin + row * SIZE + HALF + channel, row < rows)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    if weight is not None:
        offset = tl.load(bias + output).to(tl.float32) if bias is not None else 0.0
        projected = _product(
            x, squares, norm, weight, output, output >= 0, rows, eps,
            INPUTS, PARTS, ROWS, DEPTH, STAGES, WARPS,
        )  # fmt: skip
        a, b = _halves(projected + offset, x)
    else:
        projected = tl.load(x + row * INPUTS + output, row < rows, 0.0).to(tl.float32)
        in_head = _paired(0, HALF, PAIRS)
        gain = tl.where(is_query, tl.load(query_norm + in_head), tl.load(key_norm + in_head))
        scale = tl.rsqrt(tl.sum(projected * projected, 1, keep_dims=True) / SIZE + eps)
        a, b = _halves(tl.where(is_value, projected, projected * scale * gain.to(tl.float32)), x)

    if is_query:
        target = queries + (row * HEADS + head) * SIZE + channel
        stored = row < rows
    else:
        token = slot // BLOCK_TOKENS * BLOCK_STRIDE + slot % BLOCK_TOKENS * TOKEN_STRIDE
        kv_head = ((head - HEADS) % KV_HEADS).to(tl.int64)
        target = cache + token + kv_head * HEAD_STRIDE + tl.where(is_value, SIZE, 0) + channel
        stored = slot >= 0
    tl.store(target, tl.where(is_value, a, a * cos - b * sin), stored)
    tl.store(target + HALF, tl.where(is_value, b, b * cos + a * sin), stored)


@triton.jit(do_not_specialize=_VARYING)
def _gated_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, prefetch: tl.tensor, early: tl.tensor, WIDTH: tl.constexpr,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes some columns of silu(gate) * up."""
    PAIRS: tl.constexpr = OUTPUTS // 2
    first = tl.program_id(0) * PAIRS
    output = _paired(first, WIDTH, PAIRS)
    live = _paired(first, 0, PAIRS) < WIDTH
    _begin(norm, weight, output, live, prefetch, early, INPUTS, WARPS, OVERLAP)
    projected = _product(
        x, squares, norm, weight, output, live, rows, eps,
        INPUTS, PARTS, ROWS, DEPTH, STAGES, WARPS,
    )  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
    gate, up = _halves(projected, x)
    row = tl.arange(0, ROWS)[:, None]
    column = first + tl.arange(0, PAIRS)[None, :]
    stored = (row < rows) & (column < WIDTH)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, stored)


@triton.jit(do_not_specialize=_VARYING)
def _linear_kernel(
    x: tl.tensor, squares: tl.tensor, norm: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    stream: tl.tensor, out: tl.tensor, out_squares: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    prefetch: tl.tensor, early: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes some columns of a projection. With a `stream`, it adds that and sums the squares."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, PADDED)
    live = (tl.arange(0, PADDED) < OUTPUTS) & (output < WIDTH)
    _begin(norm, weight, output, live, prefetch, early, INPUTS, WARPS, OVERLAP)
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
    if OVERLAP:
        gdc_launch_dependents()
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
    x = stream.values
    rows, size = heads.cos_sin.shape
    width = len(qkv.weight)
    has_norms = heads.query_norm is not None
    tiles = tiles or choose_tiles(qkv.weight.shape, rows, card_of(x.device), ragged=has_norms)
    if has_norms:  # they need whole heads, which are too few to fill the GPU with a product
        x, _ = _linear(x, stream.squares, qkv, None, tiles)
        tiles = tiles._replace(outputs=size)
        qkv = qkv._replace(bias=None)
    tiles = tiles._replace(outputs=min(tiles.outputs, size))
    _, kv_heads, block_tokens, _ = heads.cache.shape
    queries = x.new_empty(rows, width // size - 2 * kv_heads, size)
    _heads_kernel[(width // tiles.outputs,)](
        x, stream.squares, qkv.norm, None if has_norms else qkv.weight, qkv.bias, *heads, queries,
        qkv.eps, HEADS=queries.shape[1], KV_HEADS=kv_heads, SIZE=size, BLOCK_TOKENS=block_tokens,
        BLOCK_STRIDE=heads.cache.stride(0), HEAD_STRIDE=heads.cache.stride(1),
        TOKEN_STRIDE=heads.cache.stride(2), **_options(x, stream.squares, tiles),
    )  # fmt: skip
    return queries


def gated(stream: Stream, gate_up: Projection, tiles: Tiles | None = None) -> Tensor:
    """`decode_torch.gated`, of a projection with no bias."""
    x, squares = stream
    tiles = tiles or choose_tiles(gate_up.weight.shape, len(x), card_of(x.device))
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
    tiles = tiles or choose_tiles(projection.weight.shape, len(x), card_of(x.device), ragged=True)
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


def _options(x: Tensor, squares: Tensor | None, tiles: Tiles) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    return {
        "rows": len(x),
        "prefetch": tiles.prefetch,
        "early": int(tiles.early),
        "INPUTS": x.shape[1],
        "PARTS": 0 if squares is None else len(squares),
        "ROWS": padded_rows(len(x)),
        "OUTPUTS": tiles.outputs,
        "DEPTH": tiles.depth,
        "STAGES": tiles.stages,
        "WARPS": tiles.warps,
        "OVERLAP": tiles.overlap,
        "num_warps": tiles.warps,
        "launch_pdl": tiles.overlap,
    }
