"""What a builder works with: the modules of the back end in use."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from megarl.cluster.groups import ProcessGroups
from megarl.kernels.layers import rms_norm
from megarl.models.backend import Backend, Kernel


class RMSNorm(torch.nn.RMSNorm):
    """Our norm. Megatron's refuses sequence parallelism, and Transformer Engine's is slower."""

    eps: float

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        device = torch.cuda.current_device()
        super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)
        # Megatron sums the gradients of weights with this mark over the TP ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    """Multiplies by 1 + its weight, in float32: bfloat16 would round a small weight away."""

    def forward(self, x: Tensor) -> Tensor:
        # Computed again in the backward pass, so that no float32 copy of `x` is kept.
        return checkpoint(self._in_float32, x, use_reentrant=False, preserve_rng_state=False)

    def _in_float32(self, x: Tensor) -> Tensor:
        weight = 1 + self.weight.float()
        return torch.rms_norm(x.float(), weight.shape, weight, self.eps).to(x.dtype)


@dataclass(frozen=True)
class Kit:
    """A back end's module classes, and what they are built with."""

    config: TransformerConfig
    groups: ProcessGroups
    attention_kernel: Kernel
    norm: type  # takes config, hidden_size and eps
    column_linear: type
    row_linear: type
    normed_column_linear: type | None  # `norm` and `column_linear` as one module
    fused_mlp: bool

    @property
    def tp_group(self) -> ProcessGroup:
        return self.groups.tp

    def fuse(self, norm: type) -> tuple[type, type]:
        """The norm and the first linear layer of a branch, fused if the back end can."""
        if norm is self.norm and self.normed_column_linear is not None:
            return IdentityOp, self.normed_column_linear
        return norm, self.column_linear


def make_kit(backend: Backend, config: TransformerConfig, groups: ProcessGroups) -> Kit:
    norm: type = ZeroCenteredRMSNorm if config.layernorm_zero_centered_gamma else RMSNorm
    normed_column_linear = None
    if backend.name == "te":
        from megatron.core.extensions.transformer_engine import TENorm
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        provider = TESpecProvider()
        # Fused with a linear layer, its norm also quantises.
        if backend.fp8 or config.layernorm_zero_centered_gamma:
            norm = TENorm
            normed_column_linear = provider.column_parallel_layer_norm_linear()
    else:
        provider = LocalSpecProvider()
    return Kit(
        config=config,
        groups=groups,
        attention_kernel=backend.attention,
        norm=norm,
        column_linear=provider.column_parallel_linear(),
        row_linear=provider.row_parallel_linear(),
        normed_column_linear=normed_column_linear,
        fused_mlp=backend.fused_mlp,
    )


def bound(module: type, **fixed: Any) -> type:
    """`module` with some arguments fixed. Megatron's specs take classes, not partials."""

    class Bound(module):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | fixed)

    return Bound
