"""The order in which training meets the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megarl.data.mixture import Mixture
from megarl.data.prompts import Prompt, Prompts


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
        self,
        prompts: Sequence[Prompt],
        seed: int,
        shuffle: bool,
        total: int,
        per_epoch: int = 0,
        weights: Sequence[float] = (),
    ) -> None:
        """The stream ends after `total` prompts, and an epoch after `per_epoch` if that is set.

        With `weights`, one for each file, the stream is a mixture that takes no note of epochs.
        """
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._total = total
        self._per_epoch = per_epoch or len(prompts)
        self._mixture = None
        if weights and isinstance(prompts, Prompts):
            self._mixture = Mixture(prompts.file_sizes, weights, seed, shuffle)
        self.position = 0  # the prompts drawn so far
        self.again: list[int] = []  # groups drawn before a resume, and never trained on

    @property
    def left(self) -> int:
        """The number of prompts still to come."""
        return len(self.again) + max(self._total - self.position, 0)

    def take_groups(self, count: int) -> list[int]:
        """The next `count` groups' numbers, or fewer at the end. It reads and tokenises nothing."""
        count = max(count, 0)
        repeated = self.again[:count]
        self.again = self.again[count:]
        new = range(self.position, min(self.position + count - len(repeated), self._total))
        self.position += len(new)
        return [*repeated, *new]

    def draw(self, group: int) -> Draw:
        """The prompt at this place of the stream."""
        epoch, index = divmod(group, self._per_epoch)
        if self._mixture:
            index = self._mixture.row_at(group)
        elif self._shuffle:
            index = int(_order(self._seed, epoch, len(self._prompts))[index])
        return Draw(self._prompts[index], group, epoch)
