"""From a decoding step's QKV projection to its queries, and to keys and values in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.decode_rows_triton import sum_terms
from megarl.kernels.decode_torch import Heads
from megarl.kernels.overlap_triton import overlapping, release, wait

_ROWS = 2  # for each program


@triton.jit(do_not_specialize=["rows"])
def _split_kernel(
    terms: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor, slots: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, queries: tl.tensor, eps: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    TERMS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Norms, rotates and stores one head of some rows."""
    head = tl.program_id(0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, SIZE // 2)[None, :]
    wait(OVERLAP)
    release(OVERLAP)
    cos = tl.load(cos_sin + row * SIZE + channel, row < rows)
    sin = tl.load(cos_sin + row * SIZE + SIZE // 2 + channel, row < rows)
    slot = tl.load(slots + row, row < rows, -1)
    source = terms + (row * tl.num_programs(0) + head) * SIZE + channel
    stride = rows * tl.num_programs(0) * SIZE
    a = sum_terms(source, row < rows, stride, queries, TERMS)
    b = sum_terms(source + SIZE // 2, row < rows, stride, queries, TERMS)
    if query_norm is not None:  # noqa: SIM102 (Triton decides this one as it compiles)
        if head < HEADS + KV_HEADS:
            norm = (query_norm if head < HEADS else key_norm) + channel
            scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
            a = (a * scale * tl.load(norm)).to(queries.dtype.element_ty).to(tl.float32)
            b = (b * scale * tl.load(norm + SIZE // 2)).to(queries.dtype.element_ty).to(tl.float32)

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


def split_heads(terms: Tensor, heads: Heads, eps: float) -> Tensor:
    """`decode_torch.split_heads`. A head's size must be a power of two."""
    rows, size = heads.cos_sin.shape
    _, kv_heads, block_tokens, _ = heads.cache.shape
    all_heads = terms.shape[2] // size
    queries = heads.cache.new_empty(rows, all_heads - 2 * kv_heads, size)
    _split_kernel[(all_heads, triton.cdiv(rows, _ROWS))](
        terms, *heads, queries, eps, rows, _ROWS, queries.shape[1], kv_heads, size, block_tokens,
        *heads.cache.stride()[:3], len(terms), num_warps=2, **overlapping(terms.device),
    )  # fmt: skip
    return queries
