"""How a long phase reports that it has moved."""

from collections.abc import Callable

Advance = Callable[[int], None]


def silent(done: int) -> None:
    """For callers with nobody watching."""
