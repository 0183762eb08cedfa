"""Drawing prompts from several files, in proportion to their weights."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

_HALF = Fraction(1, 2)


class Mixture:
    """An endless order of the files' rows. Any place in it is known without those before it.

    A file's draw number k is due at the time (k + 1/2) / weight, and draws go in order of time.
    So every stretch of the order has the files in nearly the exact proportion.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], seed: int, shuffle: bool
    ) -> None:
        self._sizes = sizes
        self._weights = {file: Fraction(str(w)) for file, w in enumerate(weights) if w}
        self._seed = seed
        self._shuffle = shuffle
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}  # each file's latest pass

    def row_at(self, position: int) -> int:
        """The row at this place of the order, counted through all the files."""
        file, draw = self._draw_at(position)
        file_pass, index = divmod(draw, self._sizes[file])
        if self._shuffle:
            index = int(self._order(file, file_pass)[index])
        return sum(self._sizes[:file]) + index

    def _draw_at(self, position: int) -> tuple[int, int]:
        """The file that has this place, and how many draws it has had before."""
        weights = self._weights
        # By this time, at most `position` draws were due. Only a few are left to step through.
        time = max(position - len(weights), 0) / sum(weights.values(), Fraction())
        draws = {file: math.floor(time * weight + _HALF) for file, weight in weights.items()}
        due = [((draws[file] + _HALF) / weight, file) for file, weight in weights.items()]
        heapq.heapify(due)
        for _ in range(position - sum(draws.values())):
            due_time, file = due[0]
            draws[file] += 1
            heapq.heapreplace(due, (due_time + 1 / weights[file], file))
        _, file = due[0]
        return file, draws[file]

    def _order(self, file: int, file_pass: int) -> NDArray[np.int64]:
        if file not in self._orders or self._orders[file][0] != file_pass:
            generator = np.random.default_rng([self._seed, file_pass, file])
            self._orders[file] = (file_pass, generator.permutation(self._sizes[file]))
        return self._orders[file][1]
