"""Generated folders in the user's cache."""

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megarl.errors import InputError

_SIZES = ".sizes"  # in each folder: the size of every other file, as JSON


def cached_folder(name: str, content: bytes, write: Callable[[Path], object]) -> Path:
    """A folder of files that `write` fills once for each `content`, and again if one is damaged.

    Any number of ranks may ask at once: one writes while the others wait.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megarl"
    folder = cache / f"{name}-{hashlib.sha256(content).hexdigest()[:12]}"
    if _is_whole(folder):
        return folder
    try:
        with _locked(cache / "locks" / folder.name):
            if not _is_whole(folder):
                _make(folder, write)
    except OSError as error:
        if not _is_whole(folder):  # otherwise another rank was first
            raise InputError(
                f"{folder} can't be written ({error}). Set XDG_CACHE_HOME to another folder."
            ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    """Whether every file is there, with the size that it was written with."""
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        with suppress(OSError):  # a file system without locks costs only repeated work
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make(folder: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a draft, and moves its files into place."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / folder.name
        draft.mkdir()
        write(draft)
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        (draft / _SIZES).write_text(json.dumps(sizes))
        names = [*sizes, _SIZES]
        # Unsynced files can be empty after a power cut, though their folder is in place.
        for name in names:
            _sync(draft / name)
        if folder.is_dir():  # file by file, since another run may be reading the folder
            for name in names:
                (draft / name).replace(folder / name)
        else:
            draft.rename(folder)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
