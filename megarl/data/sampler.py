"""The order in which training meets the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megarl.data.prompts import Prompt


@dataclass(frozen=True)
class Draw:
    """A prompt's turn. `group` counts the prompts drawn before it, over all epochs."""

    prompt: Prompt
    group: int
    epoch: int


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Sampler:
    """One stream of prompts that runs on across epochs."""

    def __init__(
        self, prompts: Sequence[Prompt], seed: int, shuffle: bool, total: int, per_epoch: int = 0
    ) -> None:
        """With `per_epoch`, an epoch ends after so many prompts."""
        self._prompts, self._seed, self._shuffle, self._total = prompts, seed, shuffle, total
        self._per_epoch = per_epoch or len(prompts)
        self.position = 0
        self.again: list[int] = []  # drawn before a resume, and never trained on

    @property
    def left(self) -> int:
        return len(self.again) + max(self._total - self.position, 0)

    def take(self, count: int) -> list[Draw]:
        """The next `count` prompts, or fewer at the end of the stream."""
        groups, self.again = self.again[: (count := max(count, 0))], self.again[count:]
        new = range(self.position, min(self.position + count - len(groups), self._total))
        self.position, draws = self.position + len(new), []
        for group in (*groups, *new):
            epoch, index = divmod(group, self._per_epoch)
            if self._shuffle:
                index = int(_order(self._seed, epoch, len(self._prompts))[index])
            draws.append(Draw(self._prompts[index], group, epoch))
        return draws
