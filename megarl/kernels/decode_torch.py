"""The pieces of a decoding step in plain torch: what the `decode_*_triton` kernels must compute.

Each result is rounded where the trainer rounds it, and all between is in float32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.kernels.layers import rotate

FP8_MAX = 448.0
FP8_LEAST_SCALE = 1 / (FP8_MAX * 512)  # vLLM's


class Rows(NamedTuple):
    """The input of a product."""

    values: Tensor
    scales: Tensor | None = None  # [rows, 1] in float32, which multiply values in FP8


class Linear(NamedTuple):
    """A linear layer."""

    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # [outputs, 1], as in `Rows`
    bias: Tensor | None = None


class Heads(NamedTuple):
    """What turns a projection's output into queries, and into keys and values in the cache."""

    cos_sin: Tensor  # [rows, head size] in float32: RoPE's cosines, and then its sines
    cache: Tensor  # [blocks, KV heads, tokens, 2 x head size]: a key, and then its value
    slots: Tensor  # [rows]: block x tokens + token. -1 marks a row that only pads
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


def project(x: Rows, linear: Linear) -> Tensor:
    """The layer's output as terms that add up to it: [terms, rows, outputs]."""
    output = x.values.float() @ linear.weight.float().T
    if x.scales is not None and linear.scales is not None:
        output *= x.scales * linear.scales.T
    if linear.bias is not None:
        output += linear.bias
    return output[None]


def split_heads(terms: Tensor, heads: Heads, eps: float) -> Tensor:
    """Writes the keys and values to the cache, and returns the queries: [rows, heads, size]."""
    _, kv_heads, block_tokens, _ = heads.cache.shape
    rows, size = heads.cos_sin.shape
    projected = terms.sum(0).to(heads.cache.dtype).view(rows, -1, size)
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


def gated(x: Rows, gate_up: Linear, dtype: torch.dtype) -> Tensor:
    """`activate` of a layer with no bias."""
    return activate(project(x, gate_up)[0].to(dtype))


def activate(gate_and_up: Tensor) -> Tensor:
    """silu(gate) * up, of the two halves of each row."""
    gate, up = gate_and_up.float().chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up).to(gate_and_up.dtype)


def add_and_norm(
    stream: Tensor, branch: Tensor, norm: Tensor, eps: float, fp8: bool
) -> tuple[Tensor, Rows]:
    """The stream with the terms of a branch added, and the norm of that."""
    stream = stream + branch.sum(0).to(stream.dtype)
    return stream, as_rows(_norm(stream.float() if fp8 else stream, norm, eps), fp8)


def as_rows(x: Tensor, fp8: bool) -> Rows:
    """`x`, and with `fp8` quantised."""
    if not fp8:
        return Rows(x)
    scales = (x.float().abs().amax(1, keepdim=True) / FP8_MAX).clamp(min=FP8_LEAST_SCALE)
    return Rows((x / scales).to(torch.float8_e4m3fn), scales)


def advance(
    tokens: Tensor, is_stop: Tensor, ids: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    """Moves the first rows of a step's inputs on to their new `tokens`.

    From its stop token on, a row's length is 0, like that of a row that only pads.
    """
    rows = len(tokens)
    has_ended = (lengths[:rows] == 0) | is_stop[tokens]
    ids[:rows] = tokens
    positions[:rows] += 1
    lengths[:rows] = torch.where(has_ended, 0, lengths[:rows] + 1)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
