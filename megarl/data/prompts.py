"""Prompts that are tokenised when they are drawn, and finding the overlong ones before that."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megarl.config.data import Data
from megarl.data.image import Image
from megarl.data.image_processor import Placed
from megarl.data.rendering import Chat, Rendered
from megarl.data.row import Messages, Row
from megarl.data.sample import Ids
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.data.store import Extras, Rows

Indices = NDArray[np.int64]
_SEAM_TOKENS = 16  # a template's own text may split differently beside each message
_SLOW_TO_MEASURE_BYTES = 20 << 20
_NO_BOUND = sys.maxsize // 2


@dataclass(frozen=True)
class Prompt:
    """A row, with the ids that the model is given for it."""

    row: Row
    ids: Ids
    images: tuple[Placed, ...] = ()


class Prompts(Sequence[Prompt]):
    """The rows of `files`, less the `dropped` positions, which count through all of them."""

    def __init__(
        self, files: list["Rows"], dropped: Indices, tokenizer: Tokenizer, settings: Data
    ) -> None:
        self._files = files
        self._tokenizer = tokenizer
        self._settings = settings
        self._starts = np.cumsum([0, *map(len, files)])
        self._dropped = dropped
        self._kept_before = dropped - np.arange(len(dropped))  # for each dropped row

    def __len__(self) -> int:
        return int(self._starts[-1]) - len(self._kept_before)

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        index = range(len(self))[index]  # checks it, and resolves a negative one
        index += int(np.searchsorted(self._kept_before, index, "right"))
        file = int(np.searchsorted(self._starts, index, "right")) - 1
        row = self._files[file][index - self._starts[file]]
        rendered = render(row, self._tokenizer, self._settings)
        (ids,) = _encode([row], [rendered], self._tokenizer)
        ids, images = place_images(row, ids, rendered.images, self._tokenizer, self._settings)
        row = replace(row, opening=rendered.opening)
        if images:  # which are never cut. Overlong rows with them were refused or dropped
            return Prompt(row, np.array(ids, np.int32), images)
        return Prompt(row, np.array(self._fit(row, ids), np.int32))

    @cached_property
    def sources(self) -> set[str]:
        """The rows' data sources."""
        return {kind.source for rows in self._files for kind in rows.kinds}

    @property
    def has_images(self) -> bool:
        return any(kind.extras.images for rows in self._files for kind in rows.kinds)

    @property
    def file_sizes(self) -> list[int]:
        """The number of prompts that each file has left."""
        kept_starts = self._starts - np.searchsorted(self._dropped, self._starts)
        return [int(size) for size in np.diff(kept_starts)]

    def digests(self) -> Indices:
        """The digest of each row that was not dropped, in order."""
        every = np.concatenate([rows.digests for rows in self._files] or [np.empty(0, np.int64)])
        return np.delete(every, self._dropped)

    def _fit(self, row: Row, ids: list[int]) -> list[int]:
        """The ids, cut to the limit if they are too many and `data.overlong` allows that."""
        limit = self._settings.max_prompt_tokens
        rule = self._settings.overlong
        if len(ids) <= limit:
            return ids
        if not rule.startswith("cut_"):
            raise InputError(
                f"{row.where} has {len(ids)} tokens, over data.max_prompt_tokens={limit}. "
                "Raise that, or set data.overlong to drop or cut such prompts."
            )
        head = {"cut_start": 0, "cut_middle": limit // 2, "cut_end": limit}[rule]
        tail = limit - head
        return ids[:head] + ids[len(ids) - tail :]


def rows_digest(prompts: Sequence[Prompt]) -> str:
    """A digest of the rows in use and their order. File names and templates play no part."""
    if isinstance(prompts, Prompts):
        digests = prompts.digests()
    else:
        digests = np.array([prompt.row.digest() for prompt in prompts], np.int64)
    return hashlib.blake2b(digests.astype("<i8").tobytes(), digest_size=8).hexdigest()


def render(row: Row, tokenizer: Tokenizer, settings: Data) -> Rendered:
    """The text that the model sees of a row."""
    try:
        return tokenizer.renderer.render(Chat.of(row, settings))
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None


def _encode(rows: list[Row], texts: list[Rendered], tokenizer: Tokenizer) -> list[list[int]]:
    encoded = tokenizer.encode_rendered(texts)
    for row, ids in zip(rows, encoded, strict=True):
        if not ids:
            raise InputError(f"{row.where}: the prompt has no tokens. Remove the row.")
    return encoded


def place_images(
    row: Row, ids: list[int], images: Sequence[Image], tokenizer: Tokenizer, settings: Data
) -> tuple[list[int], tuple[Placed, ...]]:
    """A row's ids with all its images' tokens."""
    try:
        return tokenizer.place_images(ids, images, settings)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None


def find_overlong(rows: "Rows", tokenizer: Tokenizer, settings: Data, vocab: int) -> Indices:
    """The indices of the rows whose prompts are over `data.max_prompt_tokens`.

    A token takes at least a byte, so only prompts with too many bytes need tokenising.
    """
    first_rows = {(kind.roles, kind.extras): kind.first for kind in reversed(rows.kinds)}
    added = {}
    for (roles, extras), first in first_rows.items():
        added[roles, extras] = _template_tokens(rows[first], extras, tokenizer, settings)
    added_by_kind = np.array([added[kind.roles, kind.extras] for kind in rows.kinds])
    most = rows.bytes + added_by_kind[rows.kind]
    # A tokenizer that is larger than the model could give any row a token that the model lacks.
    doubtful = np.flatnonzero((most > settings.max_prompt_tokens) | (tokenizer.size > vocab))
    if rows.bytes[doubtful].sum() > _SLOW_TO_MEASURE_BYTES:
        print(f"measuring {len(doubtful):,} long prompts, once", file=sys.stderr, flush=True)
    lengths = token_counts(rows, doubtful, tokenizer, settings, vocab)
    return doubtful[np.fromiter(lengths, np.int64) > settings.max_prompt_tokens]


def token_counts(
    rows: "Rows", indices: Indices, tokenizer: Tokenizer, settings: Data, vocab: int
) -> Iterator[int]:
    """The tokens in each of these rows' prompts. Refuses a token that the model lacks."""
    for batch in rows.batches(indices):
        texts = [render(row, tokenizer, settings) for row in batch]
        for row, text, ids in zip(batch, texts, _encode(batch, texts, tokenizer), strict=True):
            ids, _ = place_images(row, ids, text.images, tokenizer, settings)
            if max(ids) >= vocab:
                raise InputError(
                    f"{row.where} has token {max(ids)}, and the model has only {vocab}. "
                    "Use the tokenizer that came with the model."
                )
            yield len(ids)


def _template_tokens(row: Row, extras: "Extras", tokenizer: Tokenizer, settings: Data) -> int:
    """The most tokens that the template adds to a prompt with this one's roles and extras."""
    _encode([row], [render(row, tokenizer, settings)], tokenizer)  # it may refuse them
    if extras.images:
        return _NO_BOUND
    if extras.tools or extras.tool_calls or any(value is None for _, value in extras.arguments):
        return _NO_BOUND  # a template may write these at any length
    prompt: str | Messages = "\0"
    if not isinstance(row.prompt, str):
        prompt = [{"role": message["role"], "content": "\0"} for message in row.prompt]
    probe = replace(row, prompt=prompt, system="\0" if row.system else "")
    try:
        rendered = render(probe, tokenizer, settings)
    except InputError:
        return _NO_BOUND
    texts = len(prompt) + len(probe.system)
    if rendered.text.count("\0") > texts:  # it repeats a message
        return _NO_BOUND
    return len(tokenizer.encode_rendered([rendered])[0]) + _SEAM_TOKENS * texts
