"""Adds a weight's gradient straight into the fp32 `main_grad`, with torch's addmm.

Megatron can do that only with Apex. Without it, each micro-batch's gradient is rounded to bf16 and
added in a second pass, and the output layer refuses the setting even for Transformer Engine's
layers.
"""

from types import SimpleNamespace

from torch import Tensor

from megarl.kernels.matmul import add_product


def _accumulate(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    add_product(main_grad, output_grad.flatten(0, -2).T, inputs.flatten(0, -2))


def apply() -> None:
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
        layers._grad_accum_fusion_available = True
