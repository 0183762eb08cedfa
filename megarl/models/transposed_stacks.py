"""gpt-oss's files, whose experts are read as if each had its own matrices.

A stack is [experts, inputs, outputs], and in the first the gate's and the up projection's outputs
alternate. The released stacks are in MXFP4, and are widened as they are read.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError
from megarl.models.stored import Slices, Stored, StoredWeights, rows_and_columns

if TYPE_CHECKING:
    from torch import Tensor

_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # of each stack
_STACK = re.compile(r"(?P<experts>model\..*\.experts)\.(?P<stack>gate_up_proj|down_proj)(_blocks)?")
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a fourth bit gives the sign
_BLOCK_BYTES = 16  # with two values each, which share one power of 2
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class InTransposedStack(Stored):
    """One expert's matrix. `name` is that of the stack."""

    expert: int
    turn: int  # its place among the matrices that alternate
    turns: int
    exponents: Stored | None  # of an MXFP4 stack, which is [experts, outputs, blocks, bytes]

    def open(self) -> Slices:
        return _Matrix(super().open(), self.exponents.open() if self.exponents else None, self)


@dataclass(frozen=True)
class _Matrix:
    stack: Slices
    exponents: Slices | None
    place: InTransposedStack

    def __getitem__(self, index: Any, /) -> "Tensor":
        place = self.place
        rows, columns = rows_and_columns(index, place.shape)
        outputs = slice(rows.start * place.turns, rows.stop * place.turns)
        inputs = slice(columns.start, columns.stop)
        own = slice(place.turn, None, place.turns)
        if self.exponents is None:
            return self.stack[place.expert, inputs, outputs].T[own].contiguous()
        blocks = self.stack[place.expert, outputs][own]
        return _widen(blocks, self.exponents[place.expert, outputs][own])[:, inputs]


def _widen(blocks: "Tensor", exponents: "Tensor") -> "Tensor":
    """MXFP4 rows as bfloat16, which holds them exactly."""
    import torch

    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    codes = torch.stack([blocks & 0xF, blocks >> 4], dim=3).flatten(2)
    scales = torch.exp2(exponents.float() - _EXPONENT_BIAS)
    return (values[codes.int()] * scales[..., None]).flatten(1).bfloat16()


def unstacked_experts(tensors: StoredWeights) -> StoredWeights:
    """`tensors`, with the matrices of each stack of experts in its place."""
    result = dict(tensors)
    for name, stored in tensors.items():
        found = _STACK.fullmatch(name)
        if not found:
            continue
        del result[name]
        exponents = result.pop(f"{found['experts']}.{found['stack']}_scales", None)
        experts, inputs, outputs = _stack_shape(stored, exponents)
        matrices = _MATRICES[found["stack"]]
        shape = (outputs // len(matrices), inputs)
        dtype = "BF16" if exponents else stored.dtype
        for expert in range(experts):
            for turn, matrix in enumerate(matrices):
                result[f"{found['experts']}.{expert}.{matrix}.weight"] = InTransposedStack(
                    stored.path, name, shape, dtype, expert, turn, len(matrices), exponents
                )
    return result


def stacks_of(names: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each stack, and each of its experts, the names of the matrices that alternate."""
    found = (re.fullmatch(r"(.*\.experts)\.\d+\.down_proj\.weight", name) for name in names)
    counts = Counter(match[1] for match in found if match)
    return {
        f"{experts}.{stack}": [
            [f"{experts}.{expert}.{matrix}.weight" for matrix in matrices]
            for expert in range(count)
        ]
        for experts, count in counts.items()
        for stack, matrices in _MATRICES.items()
    }


def _stack_shape(stack: Stored, exponents: Stored | None) -> tuple[int, ...]:
    """Experts, inputs and outputs."""
    if exponents is None and len(stack.shape) == 3:
        return stack.shape
    is_mxfp4 = stack.dtype == "U8" and stack.shape[3:] == (_BLOCK_BYTES,)
    if (
        not is_mxfp4
        or not exponents
        or (exponents.dtype, exponents.shape) != ("U8", stack.shape[:3])
    ):
        raise InputError(
            f"{stack.path}: {stack.name} is neither a stack of matrices, nor MXFP4 blocks with "
            "their scales. Download the model again."
        )
    experts, outputs, blocks = exponents.shape
    return experts, blocks * 2 * _BLOCK_BYTES, outputs
