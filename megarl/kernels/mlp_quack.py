"""The dense MLP on Hopper, with SwiGLU inside QuACK's products.

While one group of warps multiplies, another applies SwiGLU to the tile before, which Triton can't
do. A tile must hold each gate beside its up projection. So activations alternate the two, and
QuACK reads and writes the weight's two halves in that order.
"""

from math import ceil
from typing import Any

import torch
from quack.activation import dswiglu
from quack.epilogue import gemm_epilogue, pack, unpack
from quack.gemm import gemm
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_gated
from torch import Tensor

from megarl.kernels.matmul import add_product

# The fastest of those tried, at Qwen2.5-1.5B's widths.
_FORWARD = GemmConfig(128, 192, pingpong=True, is_dynamic_persistent=False)
_BACKWARD = GemmConfig(128, 160, pingpong=True, is_dynamic_persistent=False)
_BY_INPUTS = (
    {"tile_M": 256, "tile_N": 192, "cluster_M": 1, "cluster_N": 2},
    {"tile_M": 128, "tile_N": 256, "cluster_M": 2, "cluster_N": 1, "max_swizzle_size": 2},
)
_BY_WEIGHT = {"tile_M": 192, "tile_N": 128, "cluster_M": 1, "cluster_N": 2, "pingpong": True}


@gemm_epilogue(mode="packed_cd_b16x2")
def _through_swiglu(acc: Any, c: Any) -> dict[str, Any]:
    """A product that is the gradient of SwiGLU's output, as that of its input `c`."""
    gate, up = unpack(c)
    by_gate, by_up, _ = dswiglu(gate, up, acc)
    return {"D": pack(by_gate, by_up)}


def fused_mlp(inputs: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    """The MLP of [tokens, hidden]. The weights' gradients go straight into their `main_grad`."""
    if torch.is_grad_enabled():
        return _FusedMLP.apply(inputs, gate_and_up, down)
    _, gated = _gate(inputs, gate_and_up, keep_pairs=False)
    return gated @ down.T


def _gate(inputs: Tensor, gate_and_up: Tensor, keep_pairs: bool) -> tuple[Tensor, Tensor]:
    """SwiGLU's input, if it is kept, and its output."""
    return gemm_gated(
        inputs, gate_and_up.T, activation="swiglu", store_preact=keep_pairs, config=_FORWARD,
        concat_layout=("B",),
    )  # fmt: skip


class _FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        pairs, gated = _gate(inputs, gate_and_up, keep_pairs=True)
        ctx.save_for_backward(inputs, pairs, gated)
        ctx.weights = gate_and_up, down
        return gated @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        inputs, pairs, gated = ctx.saved_tensors
        gate_and_up, down = ctx.weights
        grad = grad.contiguous()
        add_product(down.main_grad, grad.T, gated)
        by_pairs = torch.empty_like(pairs)
        _through_swiglu(grad, down, pairs, out={"D": by_pairs}, config=_BACKWARD)
        by_inputs = torch.empty_like(inputs)
        tiling = min(_BY_INPUTS, key=lambda option: _serial_work(option, by_inputs))
        _product(by_inputs, by_pairs, gate_and_up, concat_layout=("B",), **tiling)
        _product(
            gate_and_up.main_grad, by_pairs.T, inputs, add_to_output=True, concat_layout=("out",),
            **_BY_WEIGHT,
        )  # fmt: skip
        return by_inputs, None, None


def _serial_work(tiling: dict[str, int], out: Tensor) -> int:
    """The outputs that one multiprocessor computes. A last wave takes as long as a full one."""
    rows, columns = out.shape
    tiles = ceil(rows / tiling["tile_M"]) * ceil(columns / tiling["tile_N"])
    waves = ceil(tiles / torch.cuda.get_device_properties(out.device).multi_processor_count)
    return waves * tiling["tile_M"] * tiling["tile_N"]


def _product(out: Tensor, a: Tensor, b: Tensor, **options: Any) -> None:
    """Writes `a @ b` into `out`."""
    gemm(a[None], b.T[None], out[None], None, None, **options)
