"""Checked rows in the user's cache: one process reads a file, and every rank uses the result."""

import hashlib
import os
import pickle
import sys
import unicodedata
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megarl.cache import cached_folder
from megarl.data.fields import Keys, Malformed, parse
from megarl.data.files import MAX_ROW_BYTES, open_bytes, too_large
from megarl.data.formats import read_records
from megarl.data.row import Messages, Row
from megarl.errors import InputError

MAX_PROMPT_BYTES = 8 << 20
_BATCH_BYTES, _BATCH_ROWS = 1 << 18, 1024
_COLUMNS = ("end", "characters", "bytes", "kind", "digest")
Values = tuple[str | Messages, str, Any, dict[str, Any], str]  # a Row's, with a place for `where`


class Kind(NamedTuple):
    """Rows that a chat template and a reward's check treat alike."""

    source: str
    roles: tuple[str, ...]  # none for a prompt that is a string
    answer: str  # "missing", "empty", "object" (such as code tests), or its type's name
    first: int
    rows: int


class Rows:
    """One file's rows, each read from disk when it is asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.key = name, folder.name
        self._file = os.open(folder / "rows", os.O_RDONLY)  # mapped, it would count as resident
        weakref.finalize(self, os.close, self._file)
        index = np.asarray(np.load(folder / "index.npy", mmap_mode="r"))
        # `characters` and `bytes` are the prompt's, and `kind` counts into `kinds`.
        self._ends, self.characters, self.bytes, self.kind, self.digests = index
        self.kinds: list[Kind] = pickle.loads((folder / "kinds").read_bytes())
        # What the file's reader was unsure of.
        self.notes = [f"{name}, {note}" for note in pickle.loads((folder / "notes").read_bytes())]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Row:
        size = self._size(index)
        blob = os.pread(self._file, size, self._ends[index] - size)
        prompt, source, truth, extra, place = pickle.loads(blob)
        return Row(prompt, source, truth, extra, f"{self.name}, {place}")

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def batches(self, indices: Iterable[int]) -> Iterator[list[Row]]:
        """Those rows, few enough at a time to hold in memory."""
        batch, size = [], 0
        for index in indices:
            batch.append(self[index])
            size += self._size(index)
            if size > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _size(self, index: int) -> int:
        return int(self._ends[index] - (self._ends[index - 1] if index else 0))


def read_rows(path: Path, keys: Keys = Keys()) -> Rows:  # noqa: B008
    notes: list[str] = []

    def values() -> Iterator[Values]:
        for place, record in read_records(path, keys, notes):
            try:
                yield *parse(record, keys), place
            except Malformed as error:
                raise InputError(f"{path}, {place}{error}") from None

    with open_bytes(path):  # for its messages
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the prompts as a file.")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return _store(str(path), (digest, path.suffixes, keys), values, notes)


def keep_rows(name: str, rows: list[Row]) -> Rows:
    """Generated rows, in the form that a file's have."""
    values: list[Values] = [
        (r.prompt, r.data_source, r.ground_truth, r.extra_info, r.where.removeprefix(f"{name}, "))
        for r in rows
    ]
    return _store(name, values, lambda: values, [])


def made_once(name: str, key: object, write: Callable[[Path], object]) -> Path:
    """A cached folder that one process fills while the others wait. New code makes a new one."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    content = hashlib.sha256(code + ascii((key, sys.version_info[:2])).encode()).hexdigest()
    return cached_folder(name, content.encode(), write)


def _store(
    name: str, key: object, values: Callable[[], Iterable[Values]], notes: list[str]
) -> Rows:
    """`notes` is complete once `values` has been read."""

    def write(folder: Path) -> None:
        _write(name, values(), folder)
        (folder / "notes").write_bytes(pickle.dumps(notes))

    return Rows(name, made_once("rows", key, write))


def _write(name: str, rows: Iterable[Values], folder: Path) -> None:
    index, end = array("q"), 0
    kinds: dict[tuple[str, tuple[str, ...], str], int] = {}
    with (folder / "rows").open("wb", buffering=1 << 20) as file:
        for values in rows:
            prompt, source, truth, _, place = values
            text, roles = _text(prompt)
            size = len(text) if text.isascii() else _bytes(text, f"{name}, {place}")
            if size > MAX_PROMPT_BYTES:
                limit = f"{MAX_PROMPT_BYTES >> 20} MiB"
                raise InputError(f"{name}, {place}: the prompt is over {limit}. Shorten it.")
            try:
                blob = pickle.dumps(values)
            except RecursionError:
                raise InputError(f"{name}, {place} is nested too deeply. Flatten it.") from None
            if len(blob) > MAX_ROW_BYTES:
                raise too_large(f"{name}, {place}")
            end += file.write(blob)
            kind = kinds.setdefault((source, roles, _answer(truth)), len(kinds))
            index.extend((end, len(text), size, kind, Row(*values).digest()))
    if not index:
        raise InputError(f"{name} has no rows. Add prompts, or name another file.")
    columns = np.frombuffer(index, np.int64).reshape(-1, len(_COLUMNS)).T
    np.save(folder / "index.npy", columns)
    _, firsts, counts = np.unique(columns[-2], return_index=True, return_counts=True)
    found = [Kind(*k, int(f), int(c)) for k, f, c in zip(kinds, firsts, counts, strict=True)]
    (folder / "kinds").write_bytes(pickle.dumps(found))


def _text(prompt: str | Messages) -> tuple[str, tuple[str, ...]]:
    """All that a template might write of a prompt, and its roles."""
    if isinstance(prompt, str):
        return prompt, ()
    text, roles = "", []
    for message in prompt:
        text += message["content"] if len(message) == 2 else str(message)  # tool calls, say
        roles.append(message["role"])
    return text, tuple(roles)


def _bytes(text: str, where: str) -> int:
    """Before or after a tokenizer's normalisation, whichever is more."""
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))
    except UnicodeEncodeError:
        raise InputError(f"{where} holds broken Unicode. Correct its \\u escapes.") from None


def _answer(truth: Any) -> str:
    if isinstance(truth, str):
        start = truth.lstrip()[:1]
        return "object" if start == "{" else "str" if start else "empty"
    if truth is None:
        return "missing"
    return "object" if isinstance(truth, dict) else "empty" if truth == [] else type(truth).__name__
