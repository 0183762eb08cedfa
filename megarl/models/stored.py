"""A tensor in a model's files, of which any part can be read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from safetensors import safe_open

from megarl.models.entry import Shape

if TYPE_CHECKING:
    from torch import Tensor


class Slices(Protocol):
    """Indexing it reads that part of a tensor, and no more."""

    def __getitem__(self, index: Any, /) -> "Tensor": ...


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    path: Path
    name: str  # in the file
    shape: Shape
    dtype: str  # as safetensors spells it

    def open(self) -> Slices:
        """The file stays mapped for as long as the result lives, even if it is moved."""
        return safe_open(self.path, "pt").get_slice(self.name)


StoredWeights = dict[str, Stored]


def rows_and_columns(index: Any, shape: Shape) -> tuple[range, range]:
    """What one or two slices select of a matrix."""
    slices: tuple[slice, ...] = index if isinstance(index, tuple) else (index,)
    columns = slices[1] if len(slices) > 1 else slice(None)
    return range(shape[0])[slices[0]], range(shape[1])[columns]


def tensors_in(path: Path) -> StoredWeights:
    """The tensors of one safetensors file, from its header."""
    tensors = {}
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            tensors[name] = Stored(path, name, tuple(header.get_shape()), header.get_dtype())
    return tensors


def weights_digest(weights: StoredWeights) -> str:
    """Of the first rows of each tensor."""
    digest = hashlib.blake2b(digest_size=8)
    for name in sorted(weights):
        digest.update(weights[name].open()[:4].float().numpy().tobytes())
    return digest.hexdigest()
