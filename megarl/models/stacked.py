"""Files with one tensor for all of a layer's experts, read as if each expert had its own."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.models.stored import Slices, Stored, StoredWeights

if TYPE_CHECKING:
    from torch import Tensor

_STACK = re.compile(r"(model\..*\.experts)\.(gate_up_proj|down_proj)")
_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class InStack(Stored):
    """One expert's matrix. `name` is that of the stack."""

    expert: int
    first_row: int
    transposed: bool = False  # in the stack

    def open(self) -> Slices:
        return _Matrix(super().open(), self)


@dataclass(frozen=True)
class _Matrix:
    stack: Slices
    place: InStack

    def __getitem__(self, index: Any, /) -> "Tensor":
        rows, *columns = index if isinstance(index, tuple) else (index,)
        start, stop, _ = rows.indices(self.place.shape[0])
        first = self.place.first_row
        in_stack = slice(first + start, first + stop)
        if self.place.transposed:
            return self.stack[self.place.expert, *(columns or [slice(None)]), in_stack].T
        return self.stack[self.place.expert, in_stack, *columns]


def unstacked_experts(tensors: StoredWeights, hidden: int | None = None) -> StoredWeights:
    """`tensors`, with the matrices of each stack of experts in its place.

    Given the model's `hidden` size, it tells a transposed stack by its shape, as transformers does.
    """
    result: StoredWeights = {}
    for name, stored in tensors.items():
        stack = _STACK.fullmatch(name)
        matrices = _MATRICES[stack[2]] if stack else ()
        if not stack or len(stored.shape) != 3 or stored.shape[1] % len(matrices):
            result[name] = stored
            continue
        experts, all_rows, columns = stored.shape
        transposed = hidden == (columns if stack[2] == "down_proj" else all_rows)
        if transposed:
            all_rows, columns = columns, all_rows
        rows = all_rows // len(matrices)
        for expert in range(experts):
            for index, matrix in enumerate(matrices):
                result[f"{stack[1]}.{expert}.{matrix}.weight"] = InStack(
                    stored.path,
                    stored.name,
                    (rows, columns),
                    stored.dtype,
                    expert,
                    index * rows,
                    transposed,
                )
    return result
