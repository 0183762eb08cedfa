"""The pieces of a decoding step in plain torch: what the `decode_*_triton` kernels must compute.

Each result is rounded where the trainer rounds it, and all between is in float32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.kernels.layers import rotate
from megarl.kernels.matmul import float32_product

FP8_MAX = 448.0
FP8_LEAST_SCALE = 1 / (FP8_MAX * 512)  # vLLM's


class Rows(NamedTuple):
    """The input of a product."""

    values: Tensor
    scales: Tensor | None = None  # [rows, 1] in float32, which multiply values in FP8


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
    """`split_heads` of the stream's projection."""
    return split_heads(_normed_product(stream, qkv), heads, qkv.eps)


def split_heads(projected: Tensor, heads: Heads, eps: float) -> Tensor:
    """Writes the keys and values to the cache, and returns the queries: [rows, heads, size]."""
    _, kv_heads, block_tokens, _ = heads.cache.shape
    rows, size = heads.cos_sin.shape
    projected = projected.view(rows, -1, size)
    queries, keys, values = projected.split([projected.shape[1] - 2 * kv_heads, *[kv_heads] * 2], 1)
    if heads.query_norm is not None and heads.key_norm is not None:
        queries = _norm(queries, heads.query_norm, eps)
        keys = _norm(keys, heads.key_norm, eps)
    cos, sin = (half.contiguous() for half in heads.cos_sin.chunk(2, 1))
    entries = torch.cat([rotate(keys, cos, sin), values], 2)
    live = heads.slots >= 0
    slots = heads.slots[live]
    heads.cache[slots // block_tokens, :, slots % block_tokens] = entries[live]
    return rotate(queries, cos, sin)


def attend(queries: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Each row's attention to its `lengths` tokens, whose blocks are in its row of the `table`.

    A row that only pads has no tokens, and gets zeros.
    """
    outputs = torch.zeros_like(queries)
    for row, length in enumerate(lengths.tolist()):
        blocks = table[row, : math.ceil(length / cache.shape[2])]
        entries = cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        keys, values = entries.float().chunk(2, 2)
        grouped = queries[row].float().unflatten(0, (len(keys), -1))
        scores = grouped @ keys.mT / math.sqrt(queries.shape[2])
        outputs[row] = (scores.softmax(2) @ values).flatten(0, 1)
    return outputs


def gated(stream: Stream, gate_up: Projection) -> Tensor:
    """`activate` of the stream's projection."""
    return activate(_normed_product(stream, gate_up), fp8=False).values


def activate(gate_and_up: Tensor, fp8: bool) -> Rows:
    """silu(gate) * up, of the two halves of each row."""
    gate, up = gate_and_up.float().chunk(2, 1)
    activation = torch.nn.functional.silu(gate) * up
    return as_rows(activation if fp8 else activation.to(gate_and_up.dtype), fp8)


def add_and_norm(
    stream: Tensor, branch: Tensor, norm: Tensor, eps: float, fp8: bool
) -> tuple[Tensor, Rows]:
    """The stream with a branch added, and the norm of that."""
    stream = stream + branch
    return stream, as_rows(_norm(stream.float() if fp8 else stream, norm, eps), fp8)


def as_rows(x: Tensor, fp8: bool) -> Rows:
    """`x`, and with `fp8` quantised."""
    if not fp8:
        return Rows(x)
    scales = (x.float().abs().amax(1, keepdim=True) / FP8_MAX).clamp(min=FP8_LEAST_SCALE)
    return Rows((x / scales).to(torch.float8_e4m3fn), scales)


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
