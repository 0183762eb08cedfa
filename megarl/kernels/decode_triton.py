"""Attention for one new token of each sequence, over a paged KV cache.

This only reads memory, so what counts is that every multiprocessor always has loads under way.
All the batch's keys are cut into about equal spans, one for each program, whatever the number and
lengths of the sequences. A second kernel joins each sequence's spans.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor


TILING = Tiling(32, 4, 5, 3)


@triton.jit(do_not_specialize=["rows", "spans"])
def _span_kernel(
    queries: tl.tensor, kv: tl.tensor, pages: tl.tensor, lengths: tl.tensor, parts: tl.tensor,
    masses: tl.tensor, owners: tl.tensor, rows: tl.tensor, spans: tl.tensor, scale: tl.tensor,
    query_stride: tl.tensor, table_stride: tl.tensor, page_stride: tl.tensor,
    head_stride: tl.tensor, token_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, MEMBERS: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, span = tl.program_id(0), tl.program_id(1)
    every = tl.arange(0, ROWS)
    known = tl.load(lengths + every, every < rows, 0)
    longest = tl.maximum(tl.cdiv(tl.sum(known, 0), spans), KEYS)
    counts = tl.where(every < rows, tl.maximum(tl.cdiv(known, longest), 1), 0)
    before = tl.cumsum(counts, 0) <= span
    row, first = tl.sum(before.to(tl.int32), 0), tl.sum(tl.where(before, counts, 0), 0)
    if row < rows:
        length = tl.load(lengths + row)
        count = tl.maximum(tl.cdiv(length, longest), 1)
        start = (span - first) * tl.cdiv(length, count)
        end = tl.minimum(start + tl.cdiv(length, count), length)
        if (span == first) & (kv_head == 0):
            tl.store(owners + 2 * row, first)
            tl.store(owners + 2 * row + 1, count)

        member, channel = tl.arange(0, MEMBERS), tl.arange(0, CHANNELS)[None, :]
        head = kv_head * GROUP + member
        real = (member[:, None] < GROUP) & (channel < SIZE)
        q = tl.load(queries + row * query_stride + head[:, None] * SIZE + channel, real, 0.0)
        top = tl.full((MEMBERS,), -1e30, tl.float32)
        total = tl.zeros((MEMBERS,), tl.float32)
        out = tl.zeros((MEMBERS, CHANNELS), tl.float32)
        for at in range(start, end, KEYS):
            key = at + tl.arange(0, KEYS)
            page = tl.load(pages + row * table_stride + key // PAGE, key < end, 0).to(tl.int64)
            place = page * page_stride + kv_head * head_stride + key % PAGE * token_stride
            live = (key[:, None] < end) & (channel < SIZE)
            k = tl.load(kv + place[:, None] + channel, live, 0.0)
            v = tl.load(kv + place[:, None] + SIZE + channel, live, 0.0)
            z = tl.where(key[None, :] < end, tl.dot(q, k.T) * scale, -1e30)
            new = tl.maximum(top, tl.max(z, 1))
            exp, shrink = tl.exp2(z - new[:, None]), tl.exp2(top - new)
            out = tl.dot(exp.to(v.dtype), v, out * shrink[:, None])
            top, total = new, total * shrink + tl.sum(exp, 1)
        total = tl.maximum(total, 1.0)  # a row that only pads the batch has no keys
        slot = span * HEADS + head
        tl.store(parts + slot[:, None] * SIZE + channel, out / total[:, None], real)
        tl.store(masses + slot, top + tl.log2(total), member < GROUP)


@triton.jit
def _join_kernel(
    parts: tl.tensor, masses: tl.tensor, owners: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, SPANS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNELS)
    first, count = tl.load(owners + 2 * row), tl.load(owners + 2 * row + 1)
    top = tl.full((1,), -1e30, tl.float32)
    total = tl.zeros((1,), tl.float32)
    whole = tl.zeros((CHANNELS,), tl.float32)
    for at in range(0, count, SPANS):
        span = at + tl.arange(0, SPANS)
        slot, live = (first + span) * HEADS + head, span < count
        mass = tl.load(masses + slot, live, float("-inf"))
        real = live[:, None] & (channel[None, :] < SIZE)
        part = tl.load(parts + slot[:, None] * SIZE + channel[None, :], real, 0.0)
        new = tl.maximum(top, tl.max(mass, 0))
        weight, shrink = tl.exp2(mass - new), tl.exp2(top - new)
        whole = whole * shrink + tl.sum(part * weight[:, None], 0)
        top, total = new, total * shrink + tl.sum(weight, 0)
    result = (whole / total).to(out.dtype.element_ty)
    tl.store(out + row * out_stride + head * SIZE + channel, result, channel < SIZE)


@cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # for the interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count


def attend(
    queries: Tensor, kv: Tensor, pages: Tensor, lengths: Tensor, scale: float, out: Tensor
) -> None:
    """One row for each of `lengths`. No size that it launches depends on their values.

    `queries` and `out` are [rows, heads, size], each row in one piece. `kv` is
    [pages, KV heads, tokens, 2 size], keys before values. `pages` lists each row's pages.
    """
    (_, heads, size), (_, kv_heads, page, _), rows = queries.shape, kv.shape, len(lengths)
    spans = max(TILING.programs * _multiprocessors(kv.device) // kv_heads, 1)
    parts = queries.new_empty(spans + rows, heads, size, dtype=torch.float32)
    masses, owners = parts.new_empty(spans + rows, heads), lengths.new_empty(rows, 2)
    group, ceiling = heads // kv_heads, triton.next_power_of_2
    _span_kernel[(kv_heads, spans + rows)](
        queries, kv, pages, lengths, parts, masses, owners, rows, spans, scale * 1.4426950408889634,
        queries.stride(0), pages.stride(0), *kv.stride()[:3],
        heads, group, size, page,
        max(ceiling(rows), 256), max(ceiling(group), 16), ceiling(size), TILING.keys,
        num_warps=TILING.warps, num_stages=TILING.stages,
    )  # fmt: skip
    _join_kernel[(rows, heads)](
        parts, masses, owners, out, out.stride(0), heads, size, ceiling(size), 32, num_stages=1
    )
