"""Cutting a flat range of a rank's parameter into rectangles of the Hugging Face tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megarl.models.entry import Stack
from megarl.models.ownership import Piece

BOX_ELEMENTS = 2**22  # a box has at most so many, unless a single row has more


class Box(NamedTuple):
    """A rectangle of the Hugging Face tensor `name`. Its elements are contiguous in the range."""

    name: str
    offsets: tuple[int, ...]  # of its first element in the Hugging Face tensor
    sizes: tuple[int, ...]
    range_offset: int  # of its first element in the flat range

    @property
    def span(self) -> slice:
        """Its elements in the flat range."""
        return slice(self.range_offset, self.range_offset + math.prod(self.sizes))


def cut(
    pieces: Sequence[Piece],
    dim: int,
    shape: Sequence[int],
    start: int,
    length: int,
    max_elements: int = BOX_ELEMENTS,
) -> Iterator[Box]:
    """The boxes that cover a flat range of a shard, as far as the range lies in `pieces`.

    The shard has this `shape`, and its pieces lie along `dim`. Any dimensions between the first and
    the last have size 1. The range has `length` elements from `start`, so it may begin and end in
    the middle of a row.
    """
    width = math.prod(shape[1:])
    ndim = len(shape)
    for piece in pieces:
        # The shifts lead from a place in the shard to that in the Hugging Face tensor.
        if dim == 0:
            piece_start = piece.offset * width
            piece_end = (piece.offset + piece.length) * width
            row_shift = piece.start - piece.offset
            column_shift = 0
        else:
            assert (piece.offset, piece.length) == (0, width), "columns come from one tensor"
            piece_start = 0
            piece_end = math.prod(shape)
            row_shift = 0
            column_shift = piece.start

        position = max(piece_start, start)
        end = min(piece_end, start + length)
        while position < end:
            row, column = divmod(position, width)
            rows, columns = _next_box_sizes(column, end - position, width, max_elements)
            offsets = (row + row_shift, *[0] * (ndim - 2), column + column_shift)
            sizes = (rows, *[1] * (ndim - 2), columns)
            yield Box(piece.name, offsets[:ndim], sizes[:ndim], position - start)
            position += math.prod(sizes)


def cut_stack(
    pieces: Sequence[Piece], dim: int, stack: Stack, shape: Sequence[int], start: int, length: int
) -> Iterator[Box]:
    """`cut` for a shard of the shape [local experts, rows, columns]."""
    matrix = shape[1:]
    for piece in pieces:
        assert piece.expert is not None
        matrix_start = piece.expert % stack.local * math.prod(matrix)
        for box in cut([piece], dim, matrix, start - matrix_start, length):
            if stack.fused:
                yield box._replace(offsets=(piece.expert, *box.offsets), sizes=(1, *box.sizes))
            else:
                yield box


def _next_box_sizes(column: int, remaining: int, width: int, max_elements: int) -> tuple[int, int]:
    """The rows and columns of a box that begins at `column`: whole rows, or else part of one."""
    if column or remaining < width:
        return 1, min(width - column, remaining)
    rows = min(remaining, max_elements) // width
    return max(rows, 1), width
