"""From a flat range of a rank's parameter to rectangles of the Hugging Face tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megarl.models.ownership import Piece

BOX_ELEMENTS = 2**22  # at most, unless one row has more


class Box(NamedTuple):
    """A rectangle of the tensor `name`. In the range, it is contiguous from `at`."""

    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    at: int

    @property
    def span(self) -> slice:
        return slice(self.at, self.at + math.prod(self.sizes))


def cut(
    pieces: Sequence[Piece],
    dim: int,
    shape: Sequence[int],
    start: int,
    length: int,
    most: int = BOX_ELEMENTS,
) -> Iterator[Box]:
    """Covers what `pieces` have of `length` elements from `start` of a shard with this `shape`."""
    width, dims = math.prod(shape[1:]), len(shape)
    for piece in pieces:
        if dim == 0:
            at, end = piece.offset * width, (piece.offset + piece.length) * width
            down, right = piece.start - piece.offset, 0
        else:
            assert (piece.offset, piece.length) == (0, width), "columns come from one tensor"
            at, end, down, right = 0, math.prod(shape), 0, piece.start
        at, end = max(at, start), min(end, start + length)
        while at < end:
            row, column = divmod(at, width)
            if column or end - at < width:
                sizes = (1, min(width - column, end - at))
            else:
                sizes = (max(min(end - at, most) // width, 1), width)
            yield Box(piece.name, (row + down, column + right)[:dims], sizes[:dims], at - start)
            at += math.prod(sizes)
