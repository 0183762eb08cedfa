"""RoPE and SwiGLU in Triton. Neither keeps more than its input for the backward pass."""

from collections.abc import Sequence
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
    """Rotates all heads of one token. A `sign` of -1 rotates back, which is the gradient."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    live = (head < HEADS) & (pair < HALF)
    c = tl.load(cos + token * HALF + pair, pair < HALF)
    s = tl.load(sin + token * HALF + pair, pair < HALF) * sign
    source = x + token * token_stride + head * head_stride + pair
    a = tl.load(source, live).to(tl.float32)
    b = tl.load(source + HALF, live).to(tl.float32)
    target = out + (token * HEADS + head) * 2 * HALF + pair
    tl.store(target, (a * c - b * s).to(out.dtype.element_ty), live)
    tl.store(target + HALF, (b * c + a * s).to(out.dtype.element_ty), live)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    if x.stride(2) != 1:
        x = x.contiguous()
    tokens, heads, size = x.shape
    half = size // 2
    out = x.new_empty(x.shape)
    _rotate_kernel[(tokens,)](
        x, cos, sin, out, x.stride(0), x.stride(1), sign, heads, half,
        triton.next_power_of_2(heads), triton.next_power_of_2(half),
    )  # fmt: skip
    return out


class Rotate(torch.autograd.Function):
    """`layers.rotate` on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1.0), None, None


@triton.jit
def _split_kernel(
    qkv: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Splits and rotates all heads of one token. With BACKWARD it rotates back and joins them."""
    HEADS: tl.constexpr = KV_HEADS * (GROUP + 2)
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    live = (head < HEADS) & (pair < HALF)
    member = head % (GROUP + 2)
    kv_row = token * KV_HEADS + head // (GROUP + 2)
    key_or_value = tl.where(member == GROUP, k + kv_row * 2 * HALF, v + kv_row * 2 * HALF)
    apart = tl.where(member < GROUP, q + (kv_row * GROUP + member) * 2 * HALF, key_or_value) + pair
    joined = qkv + (token * HEADS + head) * 2 * HALF + pair
    c = tl.where(member <= GROUP, tl.load(cos + token * HALF + pair, pair < HALF), 1.0)
    s = tl.where(member <= GROUP, tl.load(sin + token * HALF + pair, pair < HALF), 0.0)
    if BACKWARD:
        source, target, s = apart, joined, -s
    else:
        source, target = joined, apart
    a = tl.load(source, live).to(tl.float32)
    b = tl.load(source + HALF, live).to(tl.float32)
    tl.store(target, a * c - b * s, live)
    tl.store(target + HALF, b * c + a * s, live)


def _split(qkv: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool) -> None:
    tokens, kv_heads, members, size = qkv.shape
    _split_kernel[(tokens,)](
        qkv, *parts, cos, sin, kv_heads, members - 2, size // 2,
        triton.next_power_of_2(kv_heads * members), triton.next_power_of_2(size // 2), backward,
    )  # fmt: skip


class SplitAndRotate(torch.autograd.Function):
    """`layers.split_and_rotate` on a GPU."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        tokens, kv_heads, members, size = qkv.shape
        counts = kv_heads * (members - 2), kv_heads, kv_heads
        parts = [qkv.new_empty(tokens, heads, size) for heads in counts]
        _split(qkv.contiguous(), parts, cos, sin, backward=False)
        ctx.save_for_backward(cos, sin)
        ctx.shape = qkv.shape
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        by_qkv = grads[0].new_empty(ctx.shape)
        _split(by_qkv, [grad.contiguous() for grad in grads], cos, sin, backward=True)
        return by_qkv, None, None


@triton.jit
def _swiglu_kernel(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one block of one token's output, or with BACKWARD its input's gradient."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    wide = token * 2 * WIDTH + column  # the offset in the input, which has both halves
    narrow = token * WIDTH + column  # and in the output
    gate = tl.load(x + wide, live).to(tl.float32)
    up = tl.load(x + wide + WIDTH, live).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        by_output = tl.load(grad + narrow, live).to(tl.float32)
        by_gate = by_output * up * sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(out + wide, by_gate.to(out.dtype.element_ty), live)
        tl.store(out + wide + WIDTH, (by_output * gate * sigmoid).to(out.dtype.element_ty), live)
    else:
        tl.store(out + narrow, (gate * sigmoid * up).to(out.dtype.element_ty), live)


def _swiglu(x: Tensor, grad: Tensor | None) -> Tensor:
    """The output, or given the output's `grad`, the input's gradient."""
    backward = grad is not None
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], 2 * width if backward else width)
    programs = x.shape[:-1].numel() * triton.cdiv(width, _BLOCK)
    _swiglu_kernel[(programs,)](x, grad if backward else x, out, width, backward, _BLOCK)
    return out


class SwiGLU(torch.autograd.Function):
    """`layers.swiglu` on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x)
        return _swiglu(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return _swiglu(x, grad.contiguous())
