"""Checked rows in the user's cache: one process reads a file, and every rank uses the result."""

import hashlib
import os
import pickle
import re
import sys
import unicodedata
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.cache import cached_folder
from megarl.config import objects
from megarl.data.fields import Keys, parse
from megarl.data.files import MAX_ROW_BYTES, Records, open_bytes, too_large
from megarl.data.formats import checked_records, is_parquet, read_records
from megarl.data.image import IMAGES, MARK, images_in
from megarl.data.image_rows import load_images
from megarl.data.row import Row
from megarl.data.values import Malformed
from megarl.errors import InputError

MAX_PROMPT_BYTES = 8 << 20
_BATCH_BYTES = 1 << 18
_BATCH_ROWS = 1024
_SCAN_BYTES = 4 << 20
_COLUMNS = ("end", "characters", "bytes", "kind", "digest")  # of the index
_values_of = attrgetter(*(field.name for field in fields(Row)))


class Extras(NamedTuple):
    """What a chat template gets of a row, beside its messages' text."""

    system: bool = False
    tools: bool = False
    tool_calls: bool = False
    arguments: tuple[tuple[str, bool | None], ...] = ()  # each with its value, if it is a switch
    unused_fields: tuple[str, ...] = ()
    images: bool = False
    bare_marks: bool = False  # whether it has an `<image>`, and no image


_NO_EXTRAS = Extras()


class Kind(NamedTuple):
    """Rows that a chat template and a reward's check treat alike."""

    source: str
    roles: tuple[str, ...]  # none for a prompt that is a string
    answer: str  # "missing", "empty", "object" (such as code tests), or its type's name
    extras: Extras
    first: int  # the index of the first such row
    rows: int


class Rows:
    """One file's rows, each read from disk when it is asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.key = folder.name
        self.home = Path(name).parent  # where the paths of its images start
        self._file = os.open(folder / "rows", os.O_RDONLY)  # mapped, it would count as resident
        weakref.finalize(self, os.close, self._file)
        index = np.asarray(np.load(folder / "index.npy", mmap_mode="r"))
        # `characters` and `bytes` are the prompt's, and `kind` counts into `kinds`.
        self._ends, self.characters, self.bytes, self.kind, self.digests = index
        self.kinds: list[Kind] = pickle.loads((folder / "kinds").read_bytes())
        self.image_paths: list[str] = pickle.loads((folder / "image_paths").read_bytes())
        # What the file's reader was unsure of.
        self.notes = [f"{name}, {note}" for note in pickle.loads((folder / "notes").read_bytes())]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Row:
        size = self._size(index)
        blob = os.pread(self._file, size, self._ends[index] - size)
        row = Row(*pickle.loads(blob))
        row.where = f"{self.name}, {row.where}"
        if self.image_paths:
            load_images(row, self.home)
        return row

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def batches(self, indices: Iterable[int]) -> Iterator[list[Row]]:
        """Those rows, few enough at a time to hold in memory."""
        batch = []
        size = 0
        for index in indices:
            batch.append(self[index])
            size += self._size(index)
            if self.image_paths:
                size += sum(len(image.content) for image in images_in(batch[-1].prompt))
            if size > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def containing(self, texts: list[str]) -> NDArray[np.bool_]:
        """For each row, whether any of its fields has one of these texts."""
        found = np.zeros(len(self), bool)
        needles = [text.encode() for text in texts]
        overlap = max(map(len, needles), default=0)
        for start in range(0, self._ends[-1], _SCAN_BYTES):
            chunk = os.pread(self._file, _SCAN_BYTES + overlap, start)
            for needle in needles:
                hits = [start + hit.start() for hit in re.finditer(re.escape(needle), chunk)]
                found[np.searchsorted(self._ends, hits, "right")] = True
        return found

    def _size(self, index: int) -> int:
        start = self._ends[index - 1] if index else 0
        return int(self._ends[index] - start)


def read_rows(path: Path, keys: Keys = Keys()) -> Rows:  # noqa: B008
    """A file's checked rows. It is parsed only if the cache doesn't have them yet."""
    notes: list[str] = []

    def values() -> Iterator[Row]:
        return _parsed(str(path), read_records(path, keys, notes), keys, is_parquet(path))

    with open_bytes(path):  # for its messages
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the prompts as a file.")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return _store(str(path), (digest, path.suffixes, keys), values, notes)


def passed_rows(reference: str, keys: Keys) -> Rows:
    """The rows that a script has passed to the Python API."""
    name = reference.removeprefix(objects.PREFIX)
    notes: list[str] = []

    def values() -> Iterator[Row]:
        records, is_arrow = objects.load(reference)
        return _parsed(name, checked_records(name, records, notes), keys, is_arrow)

    return _store(name, (objects.digest(reference), keys), values, notes)


def _parsed(name: str, records: Records, keys: Keys, from_parquet: bool) -> Iterator[Row]:
    for place, record in records:
        try:
            yield parse(record, keys, place, from_parquet)
        except Malformed as error:
            raise InputError(f"{name}, {place}{error}") from None


def keep_rows(name: str, rows: list[Row]) -> Rows:
    """Generated rows, in the form that a file's have."""
    placed = [replace(row, where=row.where.removeprefix(f"{name}, ")) for row in rows]
    return _store(name, placed, lambda: placed, [])


def made_once(name: str, key: object, write: Callable[[Path], object]) -> Path:
    """A cached folder that one process fills while the others wait. New code makes a new one."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    content = hashlib.sha256(code + ascii((key, sys.version_info[:2])).encode()).hexdigest()
    return cached_folder(name, content.encode(), write)


def _store(name: str, key: object, values: Callable[[], Iterable[Row]], notes: list[str]) -> Rows:
    """The cached rows for `key`, which `values` gives if they are missing.

    A row's `where` lacks the file's name. `notes` is complete once `values` has been read.
    """

    def write(folder: Path) -> None:
        _write(name, values(), folder)
        (folder / "notes").write_bytes(pickle.dumps(notes))

    return Rows(name, made_once("rows", key, write))


def _write(name: str, rows: Iterable[Row], folder: Path) -> None:
    """Writes the pickled rows end to end, an index of them, and their kinds."""
    index = array("q")
    end = 0
    kinds: dict[tuple[str, tuple[str, ...], str, Extras], int] = {}
    image_paths: list[str] = []
    with (folder / "rows").open("wb", buffering=1 << 20) as file:
        for row in rows:
            place = row.where
            text, roles, extras = _shape(row)
            size = len(text) if text.isascii() else text_bytes(text, f"{name}, {place}")
            if size > MAX_PROMPT_BYTES:
                limit = f"{MAX_PROMPT_BYTES >> 20} MiB"
                raise InputError(f"{name}, {place}: the prompt is over {limit}. Shorten it.")
            try:
                blob = pickle.dumps(_values_of(row))
            except RecursionError:
                raise InputError(f"{name}, {place} is nested too deeply. Flatten it.") from None
            if len(blob) > MAX_ROW_BYTES:
                raise too_large(f"{name}, {place}")
            end += file.write(blob)
            if extras.images:
                image_paths += [image.path for image in images_in(row.prompt) if image.path]
            kind = (row.data_source, roles, _answer_kind(row.ground_truth), extras)
            kind_number = kinds.setdefault(kind, len(kinds))
            index.extend((end, len(text), size, kind_number, row.digest()))
    if not index:
        raise InputError(f"{name} has no rows. Add prompts, or name another file.")
    columns = np.frombuffer(index, np.int64).reshape(-1, len(_COLUMNS)).T
    np.save(folder / "index.npy", columns)
    kind_numbers = columns[_COLUMNS.index("kind")]
    _, firsts, counts = np.unique(kind_numbers, return_index=True, return_counts=True)
    found = [
        Kind(*kind, int(first), int(count))
        for kind, first, count in zip(kinds, firsts, counts, strict=True)
    ]
    (folder / "kinds").write_bytes(pickle.dumps(found))
    (folder / "image_paths").write_bytes(pickle.dumps(image_paths))


def _shape(row: Row) -> tuple[str, tuple[str, ...], Extras]:
    """All that a template might write of a row's messages, their roles, and the row's extras."""
    text = row.system
    roles = []
    has_calls = False
    has_images = False
    if isinstance(row.prompt, str):
        text += row.prompt
    else:
        for message in row.prompt:
            text += message["content"] if len(message) == 2 else str(message)
            roles.append(message["role"])
            has_calls |= "tool_calls" in message
            has_images |= IMAGES in message
    has_context = row.system or row.tools or row.template_kwargs or row.unused_fields
    has_bare_marks = not has_images and MARK in text
    if not (has_context or has_calls or has_images or has_bare_marks):
        return text, tuple(roles), _NO_EXTRAS
    arguments = tuple(
        (name, value if isinstance(value, bool) else None)
        for name, value in row.template_kwargs.items()
    )
    extras = Extras(
        system=bool(row.system),
        tools=bool(row.tools),
        tool_calls=has_calls,
        arguments=arguments,
        unused_fields=row.unused_fields,
        images=has_images,
        bare_marks=has_bare_marks,
    )
    return text, tuple(roles), extras


def text_bytes(text: str, where: str) -> int:
    """The text's bytes, before or after a tokenizer's normalisation, whichever is more."""
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))
    except UnicodeEncodeError:
        raise InputError(f"{where} holds broken Unicode. Correct its \\u escapes.") from None


def _answer_kind(truth: Any) -> str:
    """What `Kind.answer` says of this ground truth."""
    if truth is None:
        return "missing"
    if isinstance(truth, str):
        start = truth.lstrip()[:1]
        if start == "{":
            return "object"
        return "str" if start else "empty"
    if isinstance(truth, dict):
        return "object"
    return "empty" if truth == [] else type(truth).__name__
