"""Cutting a flat range of a rank's parameter into rectangles of the Hugging Face tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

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

    The shard has this `shape`, and its pieces lie along `dim`, which is 0 unless it is a matrix.
    The range has `length` elements from `start`, so it may begin and end in the middle of a row.
    """
    width = math.prod(shape[1:])
    for piece in pieces:
        if dim == 0:
            piece_start = piece.offset * width
            piece_end = (piece.offset + piece.length) * width
        else:
            assert (piece.offset, piece.length) == (0, width), "columns come from one tensor"
            piece_start = 0
            piece_end = math.prod(shape)

        position = max(piece_start, start)
        end = min(piece_end, start + length)
        while position < end:
            offsets = [int(index) for index in np.unravel_index(position, shape)]
            sizes = _next_box_sizes(offsets, end - position, shape, max_elements)
            offsets[dim] += piece.start - piece.offset  # from the shard to the whole tensor
            yield Box(piece.name, tuple(offsets), sizes, position - start)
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


def _next_box_sizes(
    offsets: Sequence[int], remaining: int, shape: Sequence[int], max_elements: int
) -> tuple[int, ...]:
    """The sizes of a box that begins at `offsets`: whole rows, or else part of one."""
    width = math.prod(shape[1:])
    if any(offsets[1:]) or remaining < width:
        return 1, *_next_box_sizes(offsets[1:], remaining, shape[1:], width)
    rows = min(remaining, max_elements) // width
    return min(max(rows, 1), shape[0] - offsets[0]), *shape[1:]
