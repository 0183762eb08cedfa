"""The tensors that a model's files hold and that aren't trained, on their way to the export."""

import math
from collections.abc import Callable, Iterator

from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.safetensors_header import safetensors_header
from megarl.checkpoint.tensors import as_bytes
from megarl.models.stored import StoredWeights

CARRIED = "model-carried.safetensors"  # in a checkpoint's model folder, and in an export


class Carried:
    """Opens the tensors at once, since a folder may move in the course of a run."""

    def __init__(self, tensors: StoredWeights) -> None:
        self._tensors = tensors
        self._slices = {name: stored.open() for name, stored in tensors.items()}

    def blocks(self, on_progress: Callable[[], None]) -> Iterator[bytes | memoryview]:
        """The content of one safetensors file with all of them, a few rows at a time."""
        shapes = {name: stored.shape for name, stored in self._tensors.items()}
        dtypes = {name: stored.dtype for name, stored in self._tensors.items()}
        yield safetensors_header(shapes, dtypes)
        for name, slices in self._slices.items():
            if not shapes[name]:
                yield as_bytes(slices[...].reshape(1))
                continue
            height, *row_shape = shapes[name]
            step = max(BOX_ELEMENTS // math.prod(row_shape), 1)
            for first in range(0, height, step):
                yield as_bytes(slices[first : min(first + step, height)].contiguous())
                on_progress()
