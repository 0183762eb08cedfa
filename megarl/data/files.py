"""Reading text and JSON, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from megarl.errors import InputError

Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place in the file: "line 3"
MAX_ROW_BYTES = 128 << 20
_CHUNK = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` have a byte-order mark inside


def too_large(where: str) -> InputError:
    return InputError(f"{where} is over {MAX_ROW_BYTES >> 20} MiB, a row's limit. Shorten it.")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Unpacks gzip, whatever the name says. A failure to read becomes an InputError."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read: {reason}. Check the path.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with open_bytes(path) as raw:
        wide = raw.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
        try:
            yield io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig")
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with where it stands. Blank lines are passed over."""
    return ((f"{path}, {place}", record) for place, record in json_records(path))


def json_records(path: Path) -> Records:
    """Objects one after another, as in JSONL, or in one array. Neither is held whole."""
    with open_text(path) as file:
        text = _Text(file)
        if text.peek() != "[":
            while text.peek():
                place = f"line {text.line}"
                yield place, text.take(path, place)
            return
        text.at, count = text.at + 1, 0
        while text.peek() not in ("]", ""):
            count += 1
            place = f"line {text.line}, row {count}"  # an array is often on one line
            yield place, text.take(path, place)
        if not text.peek():
            raise InputError(f"{path} ends before its array does. Copy the file again.")
        text.at += 1
        if text.peek():
            raise InputError(f"{path}, line {text.line} follows the array's end. Remove it.")


class _Text:
    """A window on a file, which grows until it holds one JSON value."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._window, self._counted = file, "", 0
        self._decode = json.JSONDecoder().raw_decode
        self.at, self.line = 0, 1

    def peek(self) -> str:
        """Moves to the next value, and gives its first character, or nothing at the end."""
        while True:
            self.at = _GAP.match(self._window, self.at).end()  # type: ignore[union-attr]
            self.line += self._window.count("\n", self._counted, self.at)
            self._counted = self.at
            if self.at < len(self._window) or not self._grow():
                return self._window[self.at : self.at + 1]

    def take(self, path: Path, place: str) -> dict[str, Any]:
        while True:
            try:
                record, self.at = self._decode(self._window, self.at)
                break
            except json.JSONDecodeError as error:
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                if below := self._window.count("\n", self.at, error.pos):
                    reason += f", on line {self.line + below}"
                # A longer window helps only where the decoder ran into this one's end.
                if reason.startswith("Unterminated") or error.pos > len(self._window) - 16:
                    if len(self._window) - self.at > MAX_ROW_BYTES:
                        raise too_large(f"{path}, {place}") from None
                    if self._grow():
                        continue
            except (ValueError, RecursionError) as error:
                reason = str(error)
            raise InputError(f"{path}, {place} is not JSON ({reason}). Write one object a line.")
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place} is not a JSON object. Write one object a line.")
        return record

    def _grow(self) -> bool:
        rest = self._window[self.at :]
        more = self._file.read(max(_CHUNK, min(len(rest), MAX_ROW_BYTES - len(rest))))
        self._window, self.at, self._counted = rest + more, 0, 0
        return bool(more)
