"""Causal attention over a pack in Triton, for Hopper.

Tiles come by bulk copies, which run on past a segment's end into tokens that are then masked.
They are small, so that two programs share a multiprocessor and one's softmax hides behind the
other's products. Scores are in base 2, because exp2 is a single instruction.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_TILE = tl.constexpr(64)  # queries, and keys
_LOG2_E = tl.constexpr(math.log2(math.e))


class Spans:
    """A pack's segments, cut into the tiles that programs take. All layers share them.

    Positions count a segment's keys, of which its queries are the last. A span is five numbers: its
    first position; that of the segment's first query; the segment's keys; and the row that position
    0 has among the pack's queries, and among its keys. The slowest come first, so none ends late.
    """

    def __init__(
        self, lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device
    ) -> None:
        keys = np.array(key_lengths)
        rows = np.cumsum(lengths) - keys, np.cumsum(keys) - keys
        segments = np.stack([keys - lengths, keys, *rows], 1).tolist()
        tile = _TILE.value
        of_queries = [(first, *s) for s in segments for first in range(s[0], s[1], tile)]
        of_keys = [(first, *s) for s in segments for first in range(0, s[1], tile)]
        of_queries.sort(key=lambda span: -span[0])
        of_keys.sort(key=lambda span: max(span[:2]) - span[2])
        is_cuda = device.type == "cuda"
        table = torch.tensor(of_queries + of_keys, dtype=torch.int32, pin_memory=is_cuda)
        table = table.to(device, non_blocking=True)
        self.of_queries = table[: len(of_queries)]
        self.of_keys = table[len(of_queries) :]


@triton.jit
def _span(spans: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's span. It has one head of it."""
    at = spans + tl.program_id(0) // HEADS * 5
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def _places(
    row: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """The offsets of one head's channels in some rows of a [tokens, HEADS, SIZE]."""
    return (row[:, None].to(tl.int64) * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit(do_not_specialize=["spans", "tokens"])
def _forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, logsumexps: tl.tensor,
    spans: tl.tensor, tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Attends for a tile of queries."""
    head = tl.program_id(0) % HEADS
    first, _, keys, query_row, key_row = _span(spans, HEADS)
    position = first + tl.arange(0, _TILE)
    query = q.load([query_row + first, head * SIZE])
    column = head // GROUP * SIZE
    to_bits = scale * _LOG2_E
    total = tl.zeros((_TILE, SIZE), tl.float32)
    mass = tl.zeros((_TILE,), tl.float32)
    top = tl.full((_TILE,), -float("inf"), tl.float32)
    for start in range(0, tl.minimum(first + _TILE, keys), _TILE):
        scores = tl.dot(query, k.load([key_row + start, column]).T)
        if start + _TILE > first + 1:  # only tiles on the diagonal pay for the mask
            is_seen = (start + tl.arange(0, _TILE))[None, :] <= position[:, None]
            scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * to_bits)
        weights = tl.exp2(scores * to_bits - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        mass = mass * shrink + tl.sum(weights, 1)
        value = v.load([key_row + start, column])
        total = tl.dot(weights.to(value.dtype), value, total * shrink[:, None])
        top = new_top
    row = query_row + position
    live = position < keys
    tl.store(logsumexps + head * tokens + row, top + tl.log2(mass), live)
    tl.store(out + _places(row, head, HEADS, SIZE), total / mass[:, None], live[:, None])


@triton.jit(do_not_specialize=["spans", "tokens"])
def _by_queries_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, out: tl.tensor, by_q: tl.tensor,
    logsumexps: tl.tensor, means: tl.tensor, spans: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradient of a tile of queries, and the `means` of their weights' gradients."""
    head = tl.program_id(0) % HEADS
    first, _, keys, query_row, key_row = _span(spans, HEADS)
    position = first + tl.arange(0, _TILE)
    row = query_row + position
    live = position < keys
    by_output = grad.load([query_row + first, head * SIZE])
    output = out.load([query_row + first, head * SIZE])
    mean = tl.sum(by_output.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(means + head * tokens + row, mean, live)
    query = q.load([query_row + first, head * SIZE])
    logsumexp = tl.load(logsumexps + head * tokens + row, live, float("inf"))
    column = head // GROUP * SIZE
    to_bits = scale * _LOG2_E
    total = tl.zeros((_TILE, SIZE), tl.float32)
    for start in range(0, tl.minimum(first + _TILE, keys), _TILE):
        key = k.load([key_row + start, column])
        scores = tl.dot(query, key.T)
        by_weights = tl.dot(by_output, v.load([key_row + start, column]).T)
        weights = tl.exp2(scores * to_bits - logsumexp[:, None])
        if start + _TILE > first + 1:
            is_seen = (start + tl.arange(0, _TILE))[None, :] <= position[:, None]
            weights = tl.where(is_seen, weights, 0.0)
        by_scores = weights * (by_weights - mean[:, None])
        total = tl.dot(by_scores.to(key.dtype), key, total)
    tl.store(by_q + _places(row, head, HEADS, SIZE), total * scale, live[:, None])


@triton.jit(do_not_specialize=["spans", "tokens"])
def _by_keys_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, by_k: tl.tensor, by_v: tl.tensor,
    sources: tl.tensor, logsumexps: tl.tensor, means: tl.tensor, spans: tl.tensor,
    tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one query head's gradients for a tile of keys and values to those of their tokens."""
    head = tl.program_id(0) % HEADS
    first, first_query, keys, query_row, key_row = _span(spans, HEADS)
    position = first + tl.arange(0, _TILE)
    key = k.load([key_row + first, head // GROUP * SIZE])
    value = v.load([key_row + first, head // GROUP * SIZE])
    logsumexps += head * tokens + query_row
    means += head * tokens + query_row
    to_bits = scale * _LOG2_E
    by_key = tl.zeros((_TILE, SIZE), tl.float32)
    by_value = tl.zeros((_TILE, SIZE), tl.float32)
    # In this order of products, everything just fits in the registers.
    for start in range(tl.maximum(first, first_query), keys, _TILE):
        asker = start + tl.arange(0, _TILE)
        query = q.load([query_row + start, head * SIZE])
        by_output = grad.load([query_row + start, head * SIZE])
        logsumexp = tl.load(logsumexps + asker, asker < keys, float("inf"))  # inf: no weight
        weights = tl.exp2(tl.dot(key, query.T) * to_bits - logsumexp[None, :])
        if start < first + _TILE - 1:
            weights = tl.where(position[:, None] <= asker[None, :], weights, 0.0)
        by_value = tl.dot(weights.to(key.dtype), by_output, by_value)
        mean = tl.load(means + asker, asker < keys, 0.0)
        by_scores = weights * (tl.dot(value, by_output.T) - mean[None, :])
        by_key = tl.dot(by_scores.to(key.dtype), query, by_key)
    live = position < keys
    token = tl.load(sources + key_row + position, live, 0)
    places = _places(token, head // GROUP, HEADS // GROUP, SIZE)
    tl.atomic_add(by_k + places, by_key * scale, live[:, None], sem="relaxed")
    tl.atomic_add(by_v + places, by_value, live[:, None], sem="relaxed")


def _tiled(x: Tensor) -> TensorDescriptor:
    tokens, heads, size = x.shape
    return TensorDescriptor(x, [tokens, heads * size], [heads * size, 1], [_TILE.value, size])


class Attend(torch.autograd.Function):
    """Attention of [tokens, heads, size], where `sources` has each segment's keys as tokens."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sources: Tensor, spans: Spans, scale: float
    ) -> Tensor:
        tokens, heads, size = q.shape
        q = q.contiguous()
        k = k.index_select(0, sources)
        v = v.index_select(0, sources)
        out = torch.empty_like(q)
        logsumexps = q.new_empty(heads, tokens, dtype=torch.float32)
        ctx.spans = spans
        ctx.sizes = tokens, scale, heads, heads // k.shape[1], size
        _forward_kernel[(len(spans.of_queries) * heads,)](
            *map(_tiled, (q, k, v)), out, logsumexps, spans.of_queries, *ctx.sizes, num_stages=3
        )
        ctx.save_for_backward(q, k, v, out, logsumexps, sources)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexps, sources = ctx.saved_tensors
        tokens, heads, _ = q.shape
        spans = ctx.spans
        inputs = [_tiled(x) for x in (q, k, v, grad.contiguous())]
        by_q = torch.empty_like(q)
        means = torch.empty_like(logsumexps)
        _by_queries_kernel[(len(spans.of_queries) * heads,)](
            *inputs, _tiled(out), by_q, logsumexps, means, spans.of_queries, *ctx.sizes,
            num_stages=2,
        )  # fmt: skip
        by_kv = k.new_zeros(2, tokens, *k.shape[1:], dtype=torch.float32)
        _by_keys_kernel[(len(spans.of_keys) * heads,)](
            *inputs, *by_kv, sources, logsumexps, means, spans.of_keys, *ctx.sizes, num_stages=2
        )
        return by_q, *by_kv.to(k.dtype), None, None, None
