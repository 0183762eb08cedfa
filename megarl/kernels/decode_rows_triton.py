"""What a decoding step does between its products, each in one overlapping launch.

With `fp8`, a result is quantised with a scale for each row, as vLLM's layers would do it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.decode_torch import FP8_LEAST_SCALE, FP8_MAX, Rows
from megarl.kernels.overlap_triton import overlapping, release, wait

_MAX = tl.constexpr(FP8_MAX)
_LEAST_SCALE = tl.constexpr(FP8_LEAST_SCALE)
_BLOCK = 1024


@triton.jit
def sum_terms(
    terms: tl.tensor, live: tl.tensor, stride: tl.tensor, like: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Some elements of a product, from its terms. They are rounded to the type of `like`."""
    total = tl.load(terms, live, 0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(terms + term * stride, live, 0.0)
    return total.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _store(
    out: tl.tensor, scales: tl.tensor, place: tl.tensor, values: tl.tensor, live: tl.tensor
) -> None:
    """Stores a program's row, and quantises it if there are `scales`."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)) / _MAX, _LEAST_SCALE)
        tl.store(scales + tl.program_id(0), scale)
        values = tl.clamp(values / scale, -_MAX, _MAX)
    tl.store(out + place, values, live)


@triton.jit
def _add_and_norm_kernel(
    stream: tl.tensor, branch: tl.tensor, norm: tl.tensor, new_stream: tl.tensor, eps: tl.tensor,
    out: tl.tensor, scales: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    place = tl.program_id(0) * WIDTH + column
    gain = tl.load(norm + column, live, 0.0).to(tl.float32)
    wait(OVERLAP)
    release(OVERLAP)
    values = tl.load(stream + place, live, 0.0).to(tl.float32)
    values += sum_terms(branch + place, live, tl.num_programs(0) * WIDTH, stream, TERMS)
    values = values.to(stream.dtype.element_ty)
    tl.store(new_stream + place, values, live)
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    _store(out, scales, place, values * scale * gain, live)


@triton.jit
def _activate_kernel(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    wait(OVERLAP)
    release(OVERLAP)
    gate = tl.load(x + 2 * row * WIDTH + column, live, 0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, live)


@triton.jit
def _quantize_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0) * WIDTH + column
    wait(OVERLAP)
    release(OVERLAP)
    values = tl.load(x + place, column < WIDTH, 0.0).to(tl.float32)
    _store(out, scales, place, values, column < WIDTH)


def add_and_norm(
    stream: Tensor, branch: Tensor, norm: Tensor, eps: float, fp8: bool
) -> tuple[Tensor, Rows]:
    """`decode_torch.add_and_norm`."""
    new_stream = torch.empty_like(stream)
    out = _empty(stream, fp8)
    _add_and_norm_kernel[(len(stream),)](
        stream, branch, norm, new_stream, eps, *out, len(branch), **_options(out)
    )
    return new_stream, out


def activate(gate_and_up: Tensor) -> Tensor:
    """`decode_torch.activate`."""
    rows = len(gate_and_up)
    width = gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    _activate_kernel[(rows, triton.cdiv(width, _BLOCK))](
        gate_and_up, out, width, _BLOCK, **overlapping(out.device)
    )
    return out


def as_rows(x: Tensor, fp8: bool) -> Rows:
    """`decode_torch.as_rows`."""
    if not fp8:
        return Rows(x)
    out = _empty(x, fp8)
    _quantize_kernel[(len(x),)](x, *out, **_options(out))
    return out


def _empty(like: Tensor, fp8: bool) -> Rows:
    if not fp8:
        return Rows(like.new_empty(like.shape))
    values = like.new_empty(like.shape, dtype=torch.float8_e4m3fn)
    return Rows(values, like.new_empty(len(like), 1, dtype=torch.float32))


def _options(out: Rows) -> dict[str, Any]:
    """The arguments of a kernel whose programs each have a whole row."""
    width = out.values.shape[1]
    block = triton.next_power_of_2(width)
    warps = min(max(block // 128, 1), 16)
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps} | overlapping(out.values.device)
