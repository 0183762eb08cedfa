"""Attention for one new token of each row, from the paged KV cache.

Rows are few and of unequal lengths. So once a step, their tokens are cut into parts of about equal
size, as many as the card runs at once. In each layer one kernel attends to the parts, and another
merges each row's results. Scores are in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels import decode_tiles
from megarl.kernels.overlap_triton import overlapping, release, wait

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)
_SHORTEST_PART = tl.constexpr(128)
_HALVINGS = tl.constexpr(7)  # in the search for their size
_MERGED = tl.constexpr(16)  # parts in one step of the merge


class Programs(NamedTuple):
    """The size of the programs that attend, and their number."""

    tile: int  # tokens in one step of the loop
    warps: int
    stages: int  # the block table takes two, so five keep two tiles in flight
    per_multiprocessor: int  # as many as its registers and shared memory hold


_FOR_FEW_ROWS = Programs(128, 4, 5, 1)
_FOR_MANY_ROWS = Programs(32, 1, 3, 8)
_FOR_WIDE_HEADS = Programs(64, 4, 3, 2)


class Parts(NamedTuple):
    """The work of one step, which all layers share."""

    table: Tensor  # as in `decode_torch.attend`
    spans: Tensor  # [parts, 3]: a row, a first token and an end. Spare ones have row -1
    ends: Tensor  # [rows]: the end of each row's parts
    programs: Programs


@triton.jit(do_not_specialize=["rows", "wanted"])
def _cut_kernel(
    lengths: tl.tensor, spans: tl.tensor, ends: tl.tensor, rows: tl.tensor, wanted: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Finds one part's span. Parts are as short as they can be, if there are at most `wanted`."""
    part = tl.program_id(0)
    row = tl.arange(0, ROWS)
    length = tl.load(lengths + row, row < rows, 0)
    low = tl.maximum(tl.sum(length) // wanted, _SHORTEST_PART)
    size = tl.maximum(tl.cdiv(tl.sum(length), wanted - rows), low)  # even if all rows round up
    for _ in range(_HALVINGS):
        middle = (low + size) // 2
        fits = tl.sum(tl.cdiv(length, middle)) <= wanted
        size = tl.where(fits, middle, size)
        low = tl.where(fits, low, middle)
    counts = tl.cdiv(length, size)
    end = tl.cumsum(counts)
    if part == 0:
        tl.store(ends + row, end, row < rows)
    index = part - (end - counts)
    is_own = (index >= 0) & (index < counts)
    share = tl.cdiv(length, tl.maximum(counts, 1) * 16) * 16
    tl.store(spans + 3 * part, tl.max(tl.where(is_own, row, -1)))
    tl.store(spans + 3 * part + 1, tl.sum(tl.where(is_own, index * share, 0)))
    last = tl.minimum((index + 1) * share, length)
    tl.store(spans + 3 * part + 2, tl.sum(tl.where(is_own, last, 0)))


@triton.jit
def _attend_kernel(
    queries: tl.tensor, cache: tl.tensor, table: tl.tensor, spans: tl.tensor, outputs: tl.tensor,
    logsumexps: tl.tensor, scale: tl.tensor, table_stride: tl.tensor, GROUP: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one part, with the queries of one KV head."""
    kv_head = tl.program_id(0)
    part = tl.program_id(1)
    row = tl.load(spans + 3 * part)
    first = tl.load(spans + 3 * part + 1)
    end = tl.load(spans + 3 * part + 2)
    wait(OVERLAP)
    release(OVERLAP)
    if row < 0:
        return
    table += row * table_stride
    cache += kv_head.to(tl.int64) * HEAD_STRIDE

    PADDED: tl.constexpr = max(triton.next_power_of_2(GROUP), 16)
    member = tl.arange(0, PADDED)
    live = member < GROUP
    heads = tl.num_programs(0) * GROUP
    head = kv_head * GROUP + member
    channel = tl.arange(0, SIZE)[None, :]
    query = tl.load(queries + (row * heads + head)[:, None] * SIZE + channel, live[:, None], 0.0)
    total = tl.zeros((PADDED, SIZE), tl.float32)
    mass = tl.zeros((PADDED,), tl.float32)
    top = tl.full((PADDED,), _NO_SCORE, tl.float32)
    for start in range(first, end, TILE):
        token = start + tl.arange(0, TILE)
        is_seen = token < end
        block = tl.load(table + token // BLOCK_TOKENS, is_seen, 0).to(tl.int64)
        at = cache + (block * BLOCK_STRIDE + token % BLOCK_TOKENS * TOKEN_STRIDE)[:, None] + channel
        keys = tl.load(at, is_seen[:, None], 0.0)
        values = tl.load(at + SIZE, is_seen[:, None], 0.0)
        scores = tl.dot(query, keys.T, input_precision="ieee") * (scale * _LOG2_E)
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        mass = mass * shrink + tl.sum(weights, 1)
        total *= shrink[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
        top = new_top
    mass = tl.maximum(mass, 1.0)  # an empty part has none, and any other at least 1
    result = part * heads + head
    tl.store(outputs + result[:, None] * SIZE + channel, total / mass[:, None], live[:, None])
    tl.store(logsumexps + result, top + tl.log2(mass), live)


@triton.jit
def _merge_kernel(
    outputs: tl.tensor, logsumexps: tl.tensor, ends: tl.tensor, out: tl.tensor, SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the parts of one head of one row."""
    head = tl.program_id(0)
    row = tl.program_id(1)
    heads = tl.num_programs(0)
    first = tl.load(ends + row - 1, row > 0, 0)
    end = tl.load(ends + row)
    wait(OVERLAP)
    release(OVERLAP)

    channel = tl.arange(0, SIZE)
    total = tl.zeros((SIZE,), tl.float32)
    mass = 0.0
    top = _NO_SCORE
    for start in range(first, end, _MERGED):
        part = start + tl.arange(0, _MERGED)
        result = part * heads + head
        logsumexp = tl.load(logsumexps + result, part < end, -float("inf"))
        output = tl.load(outputs + result[:, None] * SIZE + channel, (part < end)[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(logsumexp))
        weights = tl.exp2(logsumexp - new_top)
        shrink = tl.exp2(top - new_top)
        mass = mass * shrink + tl.sum(weights)
        total = total * shrink + tl.sum(output * weights[:, None], 0)
        top = new_top
    mass = tl.maximum(mass, 1.0)  # a row that only pads has no parts
    tl.store(out + (row * heads + head) * SIZE + channel, total / mass)


def _choose_programs(streams: int, size: int, card: decode_tiles.Card) -> Programs:
    """Each KV head of each row is a stream, which takes a program or more. Timed on Hopper."""
    if size > 128:
        return _FOR_WIDE_HEADS
    is_roomy = card.shared_bytes > 1100 * size  # two tiles of keys and values, and the rest
    return _FOR_FEW_ROWS if is_roomy and 2 * streams <= card.multiprocessors else _FOR_MANY_ROWS


def cut(table: Tensor, lengths: Tensor, kv_heads: int, size: int) -> Parts:
    """Divides a step's work. The host doesn't learn the lengths, so a CUDA graph can hold it."""
    rows = len(lengths)
    card = decode_tiles.card_of(lengths.device)
    programs = _choose_programs(rows * kv_heads, size, card)
    at_once = max(programs.per_multiprocessor * card.multiprocessors // kv_heads, 1)
    wanted = at_once * math.ceil(1.25 * rows / at_once)  # whole waves, with some to cut long rows
    spans = lengths.new_empty(wanted, 3)
    ends = torch.empty_like(lengths)
    padded = max(triton.next_power_of_2(rows), 512)
    _cut_kernel[(wanted,)](lengths, spans, ends, rows, wanted, padded)
    return Parts(table, spans, ends, programs)


def attend(queries: Tensor, cache: Tensor, parts: Parts) -> Tensor:
    """`decode_torch.attend`. Some kernel that doesn't overlap must have run since `cut`."""
    rows, heads, size = queries.shape
    _, kv_heads, block_tokens, _ = cache.shape
    logsumexps = queries.new_empty(len(parts.spans), heads, dtype=torch.float32)
    outputs = logsumexps.new_empty(len(parts.spans), heads, size)
    overlap = overlapping(queries.device)
    programs = parts.programs
    _attend_kernel[(kv_heads, len(parts.spans))](
        queries, cache, parts.table, parts.spans, outputs, logsumexps, size**-0.5,
        parts.table.stride(0), heads // kv_heads, size, block_tokens, *cache.stride()[:3],
        programs.tile, num_warps=programs.warps, num_stages=programs.stages, **overlap,
    )  # fmt: skip
    out = torch.empty_like(queries)
    _merge_kernel[(heads, rows)](
        outputs, logsumexps, parts.ends, out, size, num_warps=1, num_stages=1, **overlap
    )
    return out
