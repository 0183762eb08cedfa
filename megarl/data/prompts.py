"""Tokenised prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.data.files import Row
from megarl.data.sample import Ids
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: Ids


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
