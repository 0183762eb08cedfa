"""Tensors of the whole shape that are NaN outside an engine rank's part, for vLLM's loader.

So a wrong cut can't load a wrong number. It loads NaN, which `check_loaded` finds.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from megarl.errors import RunError
from megarl.models.entry import Shape

_ALIGNMENT = 8  # elements


class Canvas:
    """Room for one bucket of whole shapes, which the next bucket takes over."""

    def __init__(self, device: torch.device) -> None:
        self._flat = torch.empty(0, device=device)

    def reserve(self, buckets: Iterable[Mapping[str, Shape]], dtype: torch.dtype) -> None:
        """Makes room for any of these buckets. Growing later costs one that a loader still has."""
        most = max((sum(_slots(shapes)) for shapes in buckets), default=0)
        if dtype != self._flat.dtype or most > len(self._flat):
            self._flat = self._flat.new_empty(0)  # first, so that it can be freed
            self._flat = torch.empty(most, dtype=dtype, device=self._flat.device)

    def blank(self, shapes: Mapping[str, Shape], dtype: torch.dtype) -> dict[str, Tensor]:
        """A tensor of NaN for each shape."""
        self.reserve([shapes], dtype)
        slots = _slots(shapes)
        pieces = self._flat[: sum(slots)].fill_(math.nan).split(slots)
        return {
            name: piece[: math.prod(shape)].view(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }


def _slots(shapes: Mapping[str, Shape]) -> list[int]:
    """The elements that each tensor takes, with its padding."""
    return [math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes.values()]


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
