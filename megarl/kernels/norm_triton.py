"""The RMS norm in Triton. It rounds once, and keeps its input and a number for each row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_NUMBERS = 2048  # that a program takes at once, if its rows are shorter
_BACKWARD_PROGRAMS = 1024  # each sums the weight's gradient over its rows


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x: tl.tensor, branch: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor,
    scales: tl.tensor, eps: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Norms some rows of `x`, or of its `total` with a `branch`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    live = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    if branch is not None:
        values += tl.load(branch + row * WIDTH + column, live, 0.0).to(tl.float32)
        values = values.to(total.dtype.element_ty).to(tl.float32)  # as the backward pass reads it
        tl.store(total + row * WIDTH + column, values, live)
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scales + row, scale, row < rows)
    tl.store(out + row * WIDTH + column, values * scale * gain, live)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, grad: tl.tensor, bypass: tl.tensor,
    by_x: tl.tensor, by_weight: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients. A `bypass` is one that reaches `x` around the norm."""
    column = tl.arange(0, PADDED)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    by_gain = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live = (row < rows) & (column < WIDTH)
        scale = tl.load(scales + row, row < rows, 0.0)
        normed = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32) * scale
        by_output = tl.load(grad + row * WIDTH + column, live, 0.0).to(tl.float32)
        by_gain += by_output * normed
        by_normed = by_output * gain
        along = tl.sum(by_normed * normed, 1, keep_dims=True) / WIDTH
        by_input = (by_normed - normed * along) * scale
        if bypass is not None:
            by_input += tl.load(bypass + row * WIDTH + column, live, 0.0).to(tl.float32)
        tl.store(by_x + row * WIDTH + column, by_input, live)
    at = by_weight + tl.program_id(0) * WIDTH + column
    tl.store(at, tl.sum(by_gain, 0, keep_dims=True), column < WIDTH)


def _options(x: Tensor) -> dict[str, int]:
    """The arguments that both kernels take."""
    padded = triton.next_power_of_2(x.shape[-1])
    return {
        "rows": x.shape[:-1].numel(),
        "WIDTH": x.shape[-1],
        "PADDED": padded,
        "ROWS": max(_NUMBERS // padded, 1),
        "num_warps": 4 if padded <= _NUMBERS else 8,
    }


def _forward(
    ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    total = x
    if branch is not None:
        branch = branch.contiguous()
        total = torch.empty_like(x)
    options = _options(x)
    out = torch.empty_like(x)
    scales = x.new_empty(options["rows"], dtype=torch.float32)
    programs = triton.cdiv(options["rows"], options["ROWS"])
    _norm_kernel[(programs,)](x, branch, weight, total, out, scales, eps, **options)
    ctx.save_for_backward(total, weight, scales)
    return total, out


def _backward(ctx: Any, grad: Tensor, bypass: Tensor | None) -> tuple[Tensor, Tensor]:
    x, weight, scales = ctx.saved_tensors
    options = _options(x)
    programs = min(triton.cdiv(options["rows"], options["ROWS"]), _BACKWARD_PROGRAMS)
    by_x = torch.empty_like(x)
    by_weight = scales.new_empty(programs, len(weight))
    _norm_backward_kernel[(programs,)](
        x, weight, scales, grad.contiguous(), bypass, by_x, by_weight, **options
    )
    return by_x, by_weight.sum(0).to(weight.dtype)


class Norm(torch.autograd.Function):
    """`layers.rms_norm` on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        _, out = _forward(ctx, x, None, weight, eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_backward(ctx, grad, None), None


class AddAndNorm(torch.autograd.Function):
    """`layers.add_and_norm` on a GPU."""

    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, branch: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return _forward(ctx, stream, branch, weight, eps)

    @staticmethod
    def backward(ctx: Any, by_total: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_stream, by_weight = _backward(ctx, grad, by_total.contiguous())
        by_branch = by_stream if ctx.needs_input_grad[1] else None
        return by_stream, by_branch, by_weight, None
