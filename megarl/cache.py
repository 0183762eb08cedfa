"""Small generated folders in the user's cache."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from megarl.errors import InputError


def cached_folder(name: str, content: bytes, write: Callable[[Path], object]) -> Path:
    """A folder that `write` fills once for each `content`. Any number of ranks may ask at once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megarl"
    folder = cache / f"{name}-{hashlib.sha256(content).hexdigest()[:12]}"
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                (draft := Path(scratch) / name).mkdir()
                write(draft)
                draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # otherwise another rank was first
            raise InputError(f"{cache} can't be written ({error}). Set XDG_CACHE_HOME.") from None
    return folder
