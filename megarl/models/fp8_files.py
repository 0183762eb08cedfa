"""Files whose matrices are in FP8 with a scale for each block, widened as they are read."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError
from megarl.models.stored import Slices, Stored, StoredWeights, rows_and_columns

if TYPE_CHECKING:
    from torch import Tensor

_SCALES = "_scale_inv"  # after the matrix's name


@dataclass(frozen=True)
class BlockScaled(Stored):
    """An FP8 matrix, which reads as bfloat16."""

    scales: Stored
    block: tuple[int, int]  # the rows and columns that share a scale

    def open(self) -> Slices:
        return _Widened(super().open(), self.scales.open(), self)


@dataclass(frozen=True)
class _Widened:
    values: Slices
    scales: Slices
    matrix: BlockScaled

    def __getitem__(self, index: Any, /) -> "Tensor":
        import torch

        rows, columns = rows_and_columns(index, self.matrix.shape)
        height, width = self.matrix.block
        block_of_column = torch.arange(columns.start, columns.stop) // width
        widened = torch.empty(len(rows), len(columns), dtype=torch.bfloat16)
        # A row of blocks at a time, so that no whole matrix exists in float32.
        for block in range(rows.start // height, math.ceil(rows.stop / height)):
            first = max(block * height, rows.start)
            last = min((block + 1) * height, rows.stop)
            values = self.values[first:last, columns.start : columns.stop].float()
            scales = self.scales[block].float()[block_of_column]
            widened[first - rows.start : last - rows.start] = values * scales
        return widened


def block_shape(config: dict[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if config.json names this kind of quantisation."""
    settings = config.get("quantization_config") or {}
    rows, columns = settings.get("weight_block_size") or (0, 0)
    if settings.get("quant_method") != "fp8" or min(rows, columns) < 1:
        return None
    return int(rows), int(columns)


def is_fp8(stored: Stored) -> bool:
    return stored.dtype.startswith("F8")


def widened(tensors: StoredWeights, block: tuple[int, int] | None) -> StoredWeights:
    """`tensors`, with each FP8 matrix and its scales as one."""
    result = dict(tensors)
    for name, stored in tensors.items():
        if not is_fp8(stored) or name.endswith(_SCALES):
            continue
        scales = result.pop(name + _SCALES, None)
        if not block or not scales or is_fp8(scales) or scales.shape != _grid(stored, block):
            raise InputError(
                f"{stored.path}: {name} is in FP8, and needs {name}{_SCALES} with a float for "
                "each block of config.json's quantization_config.weight_block_size. Use a "
                "model with such block scales, or an unquantised one."
            )
        result[name] = BlockScaled(stored.path, name, stored.shape, "BF16", scales, block)
    return result


def _grid(stored: Stored, block: tuple[int, int]) -> tuple[int, ...] | None:
    """The blocks of a matrix. Those at its edges may be smaller."""
    if len(stored.shape) != len(block):
        return None
    return tuple(math.ceil(size / step) for size, step in zip(stored.shape, block, strict=True))
