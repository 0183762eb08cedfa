"""Tokenised prompts, and the order in which training meets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megarl.data.files import Row
from megarl.data.sample import Ids
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: Ids


@dataclass(frozen=True)
class Draw:
    """A prompt's turn. `group` counts the prompts drawn before it, over all epochs."""

    prompt: Prompt
    group: int
    epoch: int


def tokenise(
    rows: Sequence[Row], tokenizer: Tokenizer, max_tokens: int, vocab: int
) -> list[Prompt]:
    """The rows that fit in `max_tokens`."""
    prompts = []
    for row in rows:
        try:
            ids = np.array(tokenizer.encode(row.prompt), np.int32)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except TypeError:  # how tokenizers reports half of a surrogate pair
            raise InputError(
                f"{row.where} holds broken Unicode. Correct its \\u escapes."
            ) from None
        if not len(ids):
            raise InputError(f"{row.where}: the prompt has no tokens. Remove the row.")
        if ids.max() >= vocab:
            raise InputError(
                f"{row.where} has token {ids.max()}, and the model has only {vocab}. "
                "Use the tokenizer that came with the model."
            )
        if len(ids) <= max_tokens:
            prompts.append(Prompt(row, ids))
    return prompts


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Sampler:
    """One stream of prompts that runs on across epochs. `position` is all of its state."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool, total: int) -> None:
        self._prompts, self._seed, self._shuffle, self._total = prompts, seed, shuffle, total
        self.position = 0

    def take(self, count: int) -> list[Draw]:
        """The next `count` prompts, or fewer at the end of the stream."""
        draws = []
        for group in range(self.position, min(self.position + count, self._total)):
            epoch, index = divmod(group, len(self._prompts))
            if self._shuffle:
                index = _order(self._seed, epoch, len(self._prompts))[index]
            draws.append(Draw(self._prompts[index], group, epoch))
        self.position += len(draws)
        return draws
