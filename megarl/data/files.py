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
_USUAL_FIX = "Write one object a line."
# By what stands where the decoder stopped.
_FIXES = {
    ("```",): "Remove the Markdown fence.",
    ("//", "/*", "#"): "Remove the comment.",
    ("'", "None", "True", "False"): "This is Python's spelling: write the rows with json.dumps.",
    ("\u201c", "\u201d"): 'Replace the curly quotes with straight ones (").',
}


def too_large(where: str) -> InputError:
    return InputError(f"{where} is over {MAX_ROW_BYTES >> 20} MiB, a row's limit. Shorten it.")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Opens a file, and unpacks gzip whatever its name. A failure to read is an InputError."""
    try:
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            yield gzip.GzipFile(fileobj=raw) if is_gzipped else raw
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read: {reason}. Check the path.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file as UTF-8, or as UTF-16 if it starts with that byte-order mark."""
    with open_bytes(path) as raw:
        is_utf16 = raw.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
        try:
            yield io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with where it stands. Blank lines are passed over."""
    return ((f"{path}, {place}", record) for place, record, _ in json_objects(path))


def json_objects(path: Path) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The place, value and text of each object, in JSONL or in one array. Neither is held whole."""
    name = str(path)  # formatting a Path for each row is slow
    with open_text(path) as file:
        text = _Text(file)
        if text.peek() != "[":
            while text.peek():
                place = f"line {text.line}"
                yield place, *text.take(f"{name}, {place}")
            return
        text.position += 1
        count = 0
        while text.peek() not in ("]", ""):
            count += 1
            place = f"line {text.line}, row {count}"  # an array is often on one line
            yield place, *text.take(f"{name}, {place}")
        if not text.peek():
            raise InputError(f"{path} ends before its array does. Copy the file again.")
        text.position += 1
        if text.peek():
            raise InputError(f"{path}, line {text.line} follows the array's end. Remove it.")


class _RepeatedKey(Exception):
    """An object gives one key two values. The argument is the key."""


class _Text:
    """A window on a file, which grows until it holds one JSON value."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._window = ""
        self._counted = 0  # how far into the window `line` has counted
        self._decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Moves to the next value, and gives its first character, or nothing at the end."""
        while True:
            gap = _GAP.match(self._window, self.position)
            self.position = gap.end()  # type: ignore[union-attr]
            self.line += self._window.count("\n", self._counted, self.position)
            self._counted = self.position
            if self.position < len(self._window) or not self._grow():
                return self._window[self.position : self.position + 1]

    def take(self, where: str) -> tuple[dict[str, Any], str]:
        """The next object, and its text."""
        while True:
            try:
                record, end = self._decode(self._window, self.position)
                break
            except json.JSONDecodeError as error:
                explanation = self._explain(error)
                # A longer window helps only where the decoder ran into this one's end.
                if error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16:
                    if len(self._window) - self.position > MAX_ROW_BYTES:
                        raise too_large(where) from None
                    if self._grow():
                        continue
                raise InputError(f"{where} is not JSON {explanation}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{where} is not JSON ({error}). {_USUAL_FIX}") from None
            except _RepeatedKey as error:
                key = json.dumps(error.args[0])
                raise InputError(f"{where} gives {key} two values. Remove one.") from None
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object. {_USUAL_FIX}")
        text = self._window[self.position : end]
        self.position = end
        return record, text

    def _explain(self, error: json.JSONDecodeError) -> str:
        """The decoder's reason in brackets, and the fix."""
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        below = self._window.count("\n", self.position, error.pos)
        if below:
            reason += f", on line {self.line + below}"
        if reason.startswith("Invalid \\"):
            return f"({reason}). Write `\\\\` for each backslash, as in \\\\sqrt."
        if reason.startswith("Invalid control"):
            return f"({reason}). Close the string, and write a line break as \\n and a tab as \\t."
        before = self._window[self.position : error.pos].rstrip()
        rest = self._window[error.pos : error.pos + 8]
        if "trailing comma" in reason or (before.endswith(",") and rest.startswith(("}", "]"))):
            return f"({reason}). Remove the comma before the closing bracket."
        fixes = (fix for starts, fix in _FIXES.items() if rest.startswith(starts))
        return f"({reason}). {next(fixes, _USUAL_FIX)}"

    def _grow(self) -> bool:
        """Drops what has been read, and reads on. Returns whether there was more."""
        rest = self._window[self.position :]
        more = self._file.read(max(_CHUNK, min(len(rest), MAX_ROW_BYTES - len(rest))))
        self._window = rest + more
        self.position = 0
        self._counted = 0
        return bool(more)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if value != record[key] and value is not record[key]:
                raise _RepeatedKey(key)
    return record
