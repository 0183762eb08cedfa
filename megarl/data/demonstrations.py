"""Rows that give the assistant's turns, as the samples that supervised fine-tuning learns."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megarl.config.data import Data
from megarl.data.image import Image
from megarl.data.image_processor import Placed
from megarl.data.prompts import place_images
from megarl.data.rendering import Chat, Rendered
from megarl.data.row import Row
from megarl.data.sample import Key, Sample, spans_of
from megarl.data.store import Rows, text_bytes
from megarl.data.tokenizer import Tokenizer
from megarl.data.turns import Turn, trained_turns
from megarl.errors import InputError

_CONTEXT_CHARACTERS = 64  # of the text before a piece, which decide how the piece begins
_SPARE_TOKENS = 16  # for a BOS, and for the space that some tokenizers put before a piece
_WORTH_A_WORD_ROWS = 20_000


@dataclass
class Line:
    """One token sequence of a chat. A template that rewrites an earlier turn starts another."""

    prompt: Rendered
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # each with whether it is trained
    # The images that each piece brings, by its number.
    images: dict[int, tuple[Image, ...]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.prompt.text + "".join(text for text, _ in self.pieces)


class Survey(NamedTuple):
    """What a pass over all of a file's rows found."""

    overlong: list[int]
    untrainable: list[int]  # those of them that have no trained token within the limit
    split: int  # how many rows have several lines
    endings: set[str]  # the markers that end turns


@dataclass(frozen=True)
class Demonstrator:
    """Turns rows into samples of at most `limit` tokens."""

    tokenizer: Tokenizer
    settings: Data
    limit: int = sys.maxsize

    def samples(self, row: Row, group: int = 0, version: int = 0) -> list[Sample]:
        """One for each of the row's lines. No engine drew them, so their log-probs are 0."""
        samples: list[Sample] = []
        for line in self.lines(row):
            prompt, response, mask, images = self._encode(row, line)
            room = max(self.limit - len(prompt), 0)
            trained = sum(mask[:room])
            if not trained:
                continue
            sample = Sample(
                key=Key(group, len(samples)),
                prompt_ids=np.array(prompt, np.int32),
                response_ids=np.array(response[:room], np.int32),
                logprobs=np.zeros(trained, np.float32),
                versions=np.full(trained, version, np.int32),
                finish="length" if len(response) > room else "stop",
                spans=spans_of(mask[:room]),
                data_source=row.data_source,
                # An image that the limit cuts comes after every trained token.
                images=tuple(image for image in images if image.places[-1] < self.limit - 1),
            )
            samples.append(sample)
        return samples

    def lines(self, row: Row) -> list[Line]:
        return _lines(self._turns(row))

    def survey(self, rows: Rows, vocab: int) -> Survey:
        """Refuses a row that can't be learned. Only those of many bytes need tokenising."""
        if len(rows) > _WORTH_A_WORD_ROWS:
            print(f"checking {len(rows):,} chats, once", file=sys.stderr, flush=True)
        overlong = []
        untrainable = []
        split = 0
        endings = set()
        for index, row in enumerate(rows):
            turns = self._turns(row)
            lines = _lines(turns)
            split += len(lines) > 1
            endings |= {turn.ending for turn in turns}
            if self._is_overlong(row, lines, vocab):
                overlong.append(index)
                if not self.samples(row):
                    untrainable.append(index)
        return Survey(overlong, untrainable, split, endings)

    def _turns(self, row: Row) -> list[Turn]:
        if not row.response:
            raise InputError(
                f'{row.where} has no response to learn. Give it "messages" with a turn of the '
                'assistant, or a "response", or name that field with data.response_key.'
            )
        try:
            turns = trained_turns(Chat.of(row, self.settings), row.response, self.tokenizer)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        if not turns:
            raise InputError(
                f"{row.where} has nothing to learn: each turn of the assistant has the weight 0, "
                "or comes before the user's first. Remove the row."
            )
        return turns

    def _is_overlong(self, row: Row, lines: Sequence[Line], vocab: int) -> bool:
        for line in lines:
            is_bounded = self.tokenizer.size <= vocab and not (line.prompt.images or line.images)
            if is_bounded and _most_tokens(line, row.where) <= self.limit:
                continue
            prompt, response, *_ = self._encode(row, line)
            largest = max(prompt + response)
            if largest >= vocab:
                raise InputError(
                    f"{row.where} has token {largest}, and the model has only {vocab}. "
                    "Use the tokenizer that came with the model."
                )
            if len(prompt) + len(response) > self.limit:
                return True
        return False

    def _encode(
        self, row: Row, line: Line
    ) -> tuple[list[int], list[int], list[bool], list[Placed]]:
        """The prompt's ids, the ids that follow it, which of those are trained, and the images."""
        images: list[Placed] = []

        def with_images(ids: list[int], own: Sequence[Image], start: int) -> list[int]:
            ids, placed = place_images(row, ids, own, self.tokenizer, self.settings)
            images.extend(image.shifted(start) for image in placed)
            return ids

        (prompt,) = self.tokenizer.encode_rendered([line.prompt])
        prompt = with_images(prompt, line.prompt.images, start=0)
        before = line.prompt.text
        response: list[int] = []
        mask: list[bool] = []
        for number, (text, is_trained) in enumerate(line.pieces):
            ids = self._continuation(before[-_CONTEXT_CHARACTERS:], text)
            ids = with_images(ids, line.images.get(number, ()), len(prompt) + len(response))
            response += ids
            mask += [is_trained] * len(ids)
            before = text
        return prompt, response, mask, images

    def _continuation(self, before: str, text: str) -> list[int]:
        """The ids of a text that follows other text, with which it shares no token.

        Tokenised alone, it would get the space that SentencePiece puts before a whole text.
        """
        for context in (before, "\n"):
            texts = [Rendered(context, False), Rendered(context + text, False)]
            start, whole = self.tokenizer.encode_rendered(texts)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self.tokenizer.encode_rendered([Rendered(text, False)])[0]


def _lines(turns: Sequence[Turn]) -> list[Line]:
    lines: list[Line] = []
    so_far = None
    seen = 0  # images
    for turn in turns:
        if so_far is not None and turn.prompt.text.startswith(so_far):
            if turn.prompt.images[seen:]:
                lines[-1].images[len(lines[-1].pieces)] = turn.prompt.images[seen:]
            lines[-1].pieces.append((turn.prompt.text.removeprefix(so_far), False))
        else:
            lines.append(Line(turn.prompt))
        lines[-1].pieces.append((turn.text, True))
        so_far = turn.prompt.text + turn.text
        seen = len(turn.prompt.images)
    return lines


def _most_tokens(line: Line, where: str) -> int:
    """A token takes at least a byte, of the text as it is or as a tokenizer normalises it."""
    return text_bytes(line.text, where) + _SPARE_TOKENS * len(line.pieces)
