"""Tokenising a chat so that a marker in a tool's or an environment's text stays text.

Before the template runs, a break is put inside each such marker. The template's text is then
tokenised piece by piece between the breaks, so neither it nor the tokenizer sees the marker.
"""

import re
import secrets
from collections import defaultdict
from typing import Any

from megarl.data.rendering import Rendered
from megarl.data.tokenizer import Tokenizer

_BREAK = f"break{secrets.token_hex(16)}"  # in ASCII, which every template writes unchanged


class Encoder:
    """Breaks markers in text from outside, and tokenises text with such breaks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        rests = defaultdict(list)
        for marker in tokenizer.markers:
            rests[re.escape(marker[0])].append(re.escape(marker[1:]))
        starts = [f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()]
        self._marker_start = re.compile("|".join(starts) or "(?!)")

    def as_text(self, value: Any) -> Any:
        """A string, or JSON that holds strings, with its markers broken."""
        if isinstance(value, str):
            valid = value.encode(errors="replace").decode()  # no tokenizer takes half a character
            return self._marker_start.sub(rf"\g<0>{_BREAK}", valid)
        if isinstance(value, list):
            return [self.as_text(item) for item in value]
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return value

    def encode(self, rendered: Rendered, after: str = "") -> list[int]:
        """A text's ids. `after` is the token that it follows, if it doesn't start a sequence."""
        first, *pieces = rendered.text.split(_BREAK)
        ids = self._following(after, first) if after else self._ids(first, rendered.add_special)
        for piece in pieces:
            ids += self._following("\n", piece)
        return ids

    def _following(self, before: str, text: str) -> list[int]:
        """The ids of `text`, without the space that SentencePiece puts at a sequence's start."""
        start = self._ids(before)
        both = self._ids(before + text)
        return both[len(start) :] if both[: len(start)] == start else self._ids(text)

    def _ids(self, text: str, add_special: bool = False) -> list[int]:
        return self._tokenizer.encode_rendered([Rendered(text, add_special)])[0]


def without_breaks(text: str) -> str:
    return text.replace(_BREAK, "")
