"""Tensors of the whole shape that are NaN outside an engine rank's part, for vLLM's loader.

So a wrong cut can't load a wrong number. It loads NaN, which `check_loaded` finds.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from megarl.errors import RunError
from megarl.models.entry import Shape


class Canvas:
    """Room for one bucket of whole shapes, which the next bucket takes over."""

    _ALIGNMENT = 8  # elements

    def __init__(self, device: torch.device) -> None:
        self._flat = torch.empty(0, device=device)

    def blank(self, shapes: Mapping[str, Shape], dtype: torch.dtype) -> dict[str, Tensor]:
        """A tensor of NaN for each shape."""
        sizes = [math.prod(shape) for shape in shapes.values()]
        slots = [size + -size % self._ALIGNMENT for size in sizes]
        if dtype != self._flat.dtype or sum(slots) > len(self._flat):
            self._flat = self._flat.new_empty(0)  # first, so that it can be freed
            self._flat = torch.empty(sum(slots), dtype=dtype, device=self._flat.device)
        pieces = self._flat[: sum(slots)].fill_(math.nan).split(slots)
        return {
            name: piece[:size].view(shapes[name])
            for name, size, piece in zip(shapes, sizes, pieces, strict=True)
        }


def check_loaded(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses an engine whose loader has read outside what its rank was sent."""
    for name, parameter in parameters:
        if parameter.dtype == torch.float8_e4m3fn:  # which has no max. Its scales show a NaN
            continue
        if parameter.numel() and parameter.max().isnan():  # which takes no memory
            raise RunError(
                f"After the first weight sync, the engine's {name} holds NaN. Unless the "
                "model's files do too, set rollout.sync_whole=true."
            )
