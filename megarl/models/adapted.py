"""Frozen weights with adapters, in the forward and the backward pass.

A device holds only the base. Each use of a matrix merges it afresh, W + scale * B @ A, and rounds
it to the model's precision. The engines get the same rounded matrix. No gradient of W is formed:
those of A and B come from low-rank products, and go straight into their float32 `main_grad`.
"""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import linear, pad

from megarl.kernels.matmul import add_product, float32_product
from megarl.kernels.merge import add_low_rank
from megarl.models.adapters import A, B, shard_shape
from megarl.models.blocks.experts import ROW_ALIGNMENT
from megarl.models.entry import Entry
from megarl.models.ownership import Place, held


class Adapted:
    """One rank's shard of a frozen parameter, with one model's adapter."""

    def __init__(
        self, base: Tensor, entries: tuple[Entry, Entry], scale: float, place: Place
    ) -> None:
        self.base = base
        self.scale = scale
        self.a, self.b = (torch.nn.Parameter(base.new_zeros(shard_shape(e))) for e in entries)
        # [rows, modules, 1]: the module of each row, where the parameter has several or padding.
        self._rows = None
        a_entry, b_entry = entries
        if {run.name for run in b_entry.runs} != {b_entry.runs[0].name}:
            modules = [name.removesuffix(A) for name in a_entry.shapes]
            self._rows = base.new_zeros(len(base), len(modules), 1)
            for piece in held(b_entry, place):
                module = modules.index(piece.name.removesuffix(B))
                self._rows[piece.offset : piece.offset + piece.length, module] = 1

    @torch.no_grad()
    def merged(self, base: Tensor | None = None) -> Tensor:
        """The merged matrix, as a new tensor. `base` stands in for a parameter that is parked."""
        base = self.base if base is None else base
        return add_low_rank(base, self._wide_b(), self.a, self.scale)

    def add_gradients(self, by_outputs: Tensor, inputs: Tensor) -> None:
        """From the gradient of a product's outputs, and its inputs. Both have a row a token."""
        by_inner = (by_outputs @ self._wide_b()).mul_(self.scale)
        add_product(_main_grad(self.a), by_inner.T, inputs)
        self._add_to_b(float32_product(by_outputs.T, inputs @ self.a.T))

    def add_grouped_gradients(self, by_outputs: Tensor, inputs: Tensor, ends: Tensor) -> None:
        """The same for a stack of experts, whose rows end at `ends`."""
        rank = self.b.shape[-1]
        spare = -rank % ROW_ALIGNMENT
        by_inner = torch._grouped_mm(by_outputs, pad(self.b, (0, spare)), ends)
        by_a = torch._grouped_mm(by_inner.T, inputs, ends)
        _main_grad(self.a).add_(by_a[:, :rank], alpha=self.scale)
        inner = torch._grouped_mm(inputs, pad(self.a, (0, 0, 0, spare)).mT, ends)
        self._add_to_b(torch._grouped_mm(by_outputs.T, inner, ends)[..., :rank])

    def add_projected_gradient(self, by_matrix: Tensor) -> None:
        """From the gradient of the merged matrix."""
        _main_grad(self.a).add_(float32_product(self._wide_b().T, by_matrix), alpha=self.scale)
        self._add_to_b(float32_product(by_matrix, self.a.T))

    def _wide_b(self) -> Tensor:
        """B with columns for the rows of every module's A, which are 0 but for a row's own."""
        return self.b if self._rows is None else (self.b[:, None] * self._rows).flatten(1)

    def _add_to_b(self, by_wide_b: Tensor) -> None:
        if self._rows is not None:
            by_wide_b = (by_wide_b.unflatten(1, (self._rows.shape[1], -1)) * self._rows).sum(1)
        _main_grad(self.b).add_(by_wide_b, alpha=self.scale)


def _main_grad(parameter: Tensor) -> Tensor:
    return parameter.main_grad  # type: ignore[attr-defined]


def follow_adapter(module: torch.nn.Module, name: str, parameter: Any) -> None:
    """Makes a module compute with whatever adapter is its parameter's `adapted` at the time."""
    if hasattr(parameter, "adapted"):
        return
    parameter.adapted = None
    if parameter.ndim == 3:  # the experts' kernel looks for it
        return
    if isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
        module._forward_impl = partial(_linear, module._forward_impl)
        return

    # Any other module reads the merged matrix. It is a small one, so its gradient costs little.
    def merged(_: torch.nn.Module) -> Tensor:
        adapted = parameter.adapted
        return _Merged.apply(adapted.a, adapted) if adapted else parameter

    module.__class__ = type(type(module).__name__, (type(module),), {name: property(merged)})


def _linear(plain: Any, input: Tensor, weight: Any, bias: Tensor | None, **options: Any) -> Tensor:
    """Stands in for the product inside Megatron's linear layers."""
    if weight.adapted is None:
        return plain(input=input, weight=weight, bias=bias, **options)
    group = options["tp_group"]
    if options["allreduce_dgrad"]:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group)
    return _Linear.apply(
        input, bias, weight.adapted, group if options["sequence_parallel"] else None
    )


class _Linear(torch.autograd.Function):
    """inputs @ merged.T + a frozen bias. With a `group`, its ranks hold parts of the sequence."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, bias: Tensor | None, adapted: Adapted, group: ProcessGroup | None
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.adapted = adapted
        ctx.group = group
        return linear(_whole_sequence(inputs, group), adapted.merged(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (own_inputs,) = ctx.saved_tensors
        inputs = _whole_sequence(own_inputs, ctx.group)
        ctx.adapted.add_gradients(grad.flatten(0, -2), inputs.flatten(0, -2))
        by_inputs = grad @ ctx.adapted.merged()
        if ctx.group is not None:
            by_inputs = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                by_inputs, ctx.group
            )
        return by_inputs, None, None, None


def _whole_sequence(inputs: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return inputs
    return tensor_parallel.gather_from_sequence_parallel_region(inputs, group=group)


class _Merged(torch.autograd.Function):
    """The merged matrix. It takes A only so that autograd calls its backward pass."""

    @staticmethod
    def forward(ctx: Any, _a: Tensor, adapted: Adapted) -> Tensor:
        ctx.adapted = adapted
        return adapted.merged()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.adapted.add_projected_gradient(grad)
        return None, None
