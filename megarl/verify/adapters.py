"""The plain model for a run with adapters. Their gradients follow from the whole matrices'."""

from typing import Any

import torch
from torch import Tensor

from megarl.kernels.merge import add_change
from megarl.models.adapters import A, B
from megarl.models.entry import Shape
from megarl.models.peft_folder import Start
from megarl.training.adapted_network import random_factor
from megarl.verify.plain import PlainModel

_CHANGE = 2.0**-5  # of a typical weight, as in `perturb`


def perturbed_factor(start: Start, name: str, shape: Shape) -> Tensor:
    """A random factor, such that its adapter changes the matrix by enough to survive bf16."""
    factor = random_factor(name, shape, seed=-1)
    if name.endswith(A):
        return factor
    return factor * _CHANGE / start.adapters[name.removesuffix(B)].scale


class PlainAdaptedModel(PlainModel):
    """Its reference has the adapters that the run starts with, and its actor random ones."""

    def __init__(self, start: Start, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._start = start
        self._modules = {
            module if module in self._checkpoint else f"{module}.weight": module
            for module in start.adapters
        }
        self._factors = {}
        for name, module in self._modules.items():
            matrix = self._checkpoint[name]
            *experts, rows, columns = matrix.shape
            rank = start.adapters[module].rank
            for factor, shape in ((A, (*experts, rank, columns)), (B, (*experts, rows, rank))):
                values = perturbed_factor(start, module + factor, shape)
                self._factors[module + factor] = values.to(matrix.dtype)

    def weight(self, name: str) -> Tensor:
        return self._factors[name]

    def _stored_weight(self, name: str, perturbed: bool) -> Tensor:
        base = self._checkpoint[name]
        module = self._modules.get(name)
        readers = self._start.readers
        if module is None or not (perturbed or readers):
            return base
        names = (module + A, module + B)
        a, b = (self._factors[x] if perturbed else readers[x]().to(base.dtype) for x in names)
        change = (b.float() @ a.float()).to(base.dtype)
        return add_change(base, change, self._start.adapters[module].scale)

    def _trained_gradients(self, computed: dict[str, Tensor]) -> dict[str, Tensor]:
        gradients = {}
        for name, module in self._modules.items():
            whole = self._start.adapters[module].scale * computed[name].to(torch.float32)
            gradients[module + A] = self._factors[module + B].float().mT @ whole
            gradients[module + B] = whole @ self._factors[module + A].float().mT
        return gradients
