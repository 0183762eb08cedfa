"""From a decoding step's QKV projection to its queries, and to keys and values in the cache."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.decode_torch import Heads
from megarl.kernels.overlap_triton import overlapping, release, wait

_ROWS = 8  # for each program


@triton.jit
def rotation(
    cos_sin: tl.tensor, slots: tl.tensor, row: tl.tensor, rows: tl.tensor, channel: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Some rows' cosines and sines for some channels, and their slots."""
    cos = tl.load(cos_sin + row * SIZE + channel, row < rows)
    sin = tl.load(cos_sin + row * SIZE + SIZE // 2 + channel, row < rows)
    return cos, sin, tl.load(slots + row, row < rows, -1)


@triton.jit
def store_head(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, slot: tl.tensor, queries: tl.tensor,
    cache: tl.tensor, head: tl.tensor, row: tl.tensor, rows: tl.tensor, channel: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates and stores some channels `a` of a head's first half, with `b` of its second."""
    is_value = head >= HEADS + KV_HEADS
    if head < HEADS:
        target = queries + (row * HEADS + head) * SIZE + channel
        stored = row < rows
    else:
        token = slot // BLOCK_TOKENS * BLOCK_STRIDE + slot % BLOCK_TOKENS * TOKEN_STRIDE
        kv_head = ((head - HEADS) % KV_HEADS).to(tl.int64)
        target = cache + token + kv_head * HEAD_STRIDE + tl.where(is_value, SIZE, 0) + channel
        stored = slot >= 0
    tl.store(target, tl.where(is_value, a, a * cos - b * sin), stored)
    tl.store(target + SIZE // 2, tl.where(is_value, b, b * cos + a * sin), stored)


@triton.jit(do_not_specialize=["rows"])
def _split_kernel(
    x: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor, slots: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, queries: tl.tensor, eps: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Norms, rotates and stores one head of some rows."""
    head = tl.program_id(0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, SIZE // 2)[None, :]
    wait(OVERLAP)
    release(OVERLAP)
    cos, sin, slot = rotation(cos_sin, slots, row, rows, channel, SIZE)
    source = x + (row * tl.num_programs(0) + head) * SIZE + channel
    a = tl.load(source, row < rows, 0.0).to(tl.float32)
    b = tl.load(source + SIZE // 2, row < rows, 0.0).to(tl.float32)
    if query_norm is not None:  # noqa: SIM102 (Triton decides this one as it compiles)
        if head < HEADS + KV_HEADS:
            norm = (query_norm if head < HEADS else key_norm) + channel
            scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
            a = (a * scale * tl.load(norm)).to(x.dtype.element_ty).to(tl.float32)
            b = (b * scale * tl.load(norm + SIZE // 2)).to(x.dtype.element_ty).to(tl.float32)
    store_head(
        a, b, cos, sin, slot, queries, cache, head, row, rows, channel,
        HEADS, KV_HEADS, SIZE, BLOCK_TOKENS, BLOCK_STRIDE, HEAD_STRIDE, TOKEN_STRIDE,
    )  # fmt: skip


def split_heads(projected: Tensor, heads: Heads, eps: float) -> Tensor:
    """`decode_torch.split_heads`. A head's size must be a power of two."""
    rows, size = heads.cos_sin.shape
    queries = empty_queries(heads, projected.shape[1])
    _split_kernel[(projected.shape[1] // size, triton.cdiv(rows, _ROWS))](
        projected, *heads, queries, eps, rows, _ROWS, num_warps=2, **layout(queries, heads.cache),
        **overlapping(projected.device),
    )  # fmt: skip
    return queries


def empty_queries(heads: Heads, width: int) -> Tensor:
    """Room for the queries of a projection with `width` outputs."""
    rows, size = heads.cos_sin.shape
    return heads.cache.new_empty(rows, width // size - 2 * heads.cache.shape[1], size)


def layout(queries: Tensor, cache: Tensor) -> dict[str, Any]:
    """The constants that `store_head` takes."""
    return {
        "HEADS": queries.shape[1],
        "KV_HEADS": cache.shape[1],
        "SIZE": queries.shape[2],
        "BLOCK_TOKENS": cache.shape[2],
        "BLOCK_STRIDE": cache.stride(0),
        "HEAD_STRIDE": cache.stride(1),
        "TOKEN_STRIDE": cache.stride(2),
    }
