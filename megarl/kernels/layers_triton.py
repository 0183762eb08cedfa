"""The Triton side of kernels.layers. Neither keeps more than its input for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _rotate_kernel(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, sign: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    live = (head < HEADS) & (pair < HALF)
    c = tl.load(cos + token * HALF + pair, pair < HALF)
    s = tl.load(sin + token * HALF + pair, pair < HALF) * sign
    source = x + token * token_stride + head * head_stride + pair
    a, b = tl.load(source, live).to(tl.float32), tl.load(source + HALF, live).to(tl.float32)
    target = out + (token * HEADS + head) * 2 * HALF + pair
    tl.store(target, (a * c - b * s).to(out.dtype.element_ty), live)
    tl.store(target + HALF, (b * c + a * s).to(out.dtype.element_ty), live)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    (tokens, heads, size), out = x.shape, x.new_empty(x.shape)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _rotate_kernel[(tokens,)](x, cos, sin, out, *x.stride()[:2], sign, heads, size // 2, *blocks)
    return out


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1.0), None, None


@triton.jit
def _swiglu_kernel(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live, wide, narrow = column < WIDTH, token * 2 * WIDTH + column, token * WIDTH + column
    gate = tl.load(x + wide, live).to(tl.float32)
    up = tl.load(x + wide + WIDTH, live).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        g = tl.load(grad + narrow, live).to(tl.float32)
        by_gate = g * up * sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(out + wide, by_gate.to(out.dtype.element_ty), live)
        tl.store(out + wide + WIDTH, (g * gate * sigmoid).to(out.dtype.element_ty), live)
    else:
        tl.store(out + narrow, (gate * sigmoid * up).to(out.dtype.element_ty), live)


def _swiglu(x: Tensor, grad: Tensor | None) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width if grad is None else 2 * width)
    programs = x.shape[:-1].numel() * triton.cdiv(width, _BLOCK)
    _swiglu_kernel[(programs,)](
        x, x if grad is None else grad, out, width, grad is not None, _BLOCK
    )
    return out


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x)
        return _swiglu(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _swiglu(ctx.saved_tensors[0], grad.contiguous())
