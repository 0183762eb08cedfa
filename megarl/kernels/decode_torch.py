"""The fused products of a decoding step in plain torch: what `decode_triton` must compute.

Each result is rounded where the trainer rounds it, and all between is in float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megarl.kernels.layers import rotate
from megarl.kernels.matmul import float32_product


class Stream(NamedTuple):
    """The residual stream. Its writer sums its squares, so that no norm has to read it twice."""

    values: Tensor  # [rows, hidden]
    squares: Tensor  # [parts, rows], in float32. The parts add up to each row's sum

    @classmethod
    def of(cls, values: Tensor) -> "Stream":
        return cls(values, values.float().square().sum(1)[None])


class Projection(NamedTuple):
    """A linear layer, with the RMS norm before it if it has one."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Tensor | None = None  # its weight
    eps: float = 0.0


class Heads(NamedTuple):
    """What turns a projection's output into queries, and into keys and values in the cache."""

    cos_sin: Tensor  # [rows, head size] in float32: RoPE's cosines, and then its sines
    cache: Tensor  # [blocks, KV heads, tokens, 2 x head size]: a key, and then its value
    slots: Tensor  # [rows]: block x tokens + token. -1 marks a row that only pads
    query_norm: Tensor | None = None  # with the projection's `eps`
    key_norm: Tensor | None = None


def attention_inputs(stream: Stream, qkv: Projection, heads: Heads) -> Tensor:
    """Writes the keys and values to the cache, and returns the queries: [rows, heads, size]."""
    _, kv_heads, block_tokens, _ = heads.cache.shape
    rows, size = heads.cos_sin.shape
    projected = _normed_product(stream, qkv).view(rows, -1, size)
    queries, keys, values = projected.split([projected.shape[1] - 2 * kv_heads, *[kv_heads] * 2], 1)
    if heads.query_norm is not None and heads.key_norm is not None:
        queries = _norm(queries, heads.query_norm, qkv.eps)
        keys = _norm(keys, heads.key_norm, qkv.eps)
    cos, sin = (half.contiguous() for half in heads.cos_sin.chunk(2, 1))
    entries = torch.cat([rotate(keys, cos, sin), values], 2)
    live = heads.slots >= 0
    slots = heads.slots[live]
    heads.cache[slots // block_tokens, :, slots % block_tokens] = entries[live]
    return rotate(queries, cos, sin)


def gated(stream: Stream, gate_up: Projection) -> Tensor:
    """silu(gate) * up, of the two halves of the projection's output."""
    gate, up = _normed_product(stream, gate_up).float().chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up).to(stream.values.dtype)


def add_to_stream(stream: Stream, x: Tensor, projection: Projection) -> Stream:
    """The stream, plus the projection of `x`."""
    output = float32_product(x, projection.weight.T).to(x.dtype)
    if projection.bias is not None:
        output = output + projection.bias
    return Stream.of(stream.values + output)


def _normed_product(stream: Stream, projection: Projection) -> Tensor:
    assert projection.norm is not None
    x = _norm(stream.values, projection.norm, projection.eps)
    output = float32_product(x, projection.weight.T)
    if projection.bias is not None:
        output += projection.bias
    return output.to(x.dtype)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
