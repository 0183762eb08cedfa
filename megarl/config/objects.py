"""Objects that a script passes to the Python API, which settings then name as `object:NAME`.

Each is a file in a private folder that lasts as long as the call: a line with its digest, and then
its pickle. Ranks and reward workers find the folder through their environment.
"""

import os
import pickle
from pathlib import Path
from typing import Any

from megarl.config import imports
from megarl.errors import InputError

PREFIX = "object:"
FOLDER_VARIABLE = "MEGARL_OBJECTS"


def is_object(reference: str) -> bool:
    return reference.startswith(PREFIX)


def store(folder: Path, name: str, pickled: bytes, digest: str) -> str:
    """Writes an object's file, and returns the reference to it."""
    (folder / name).write_bytes(f"{digest}\n".encode() + pickled)
    return PREFIX + name


def file_of(reference: str) -> Path:
    name = reference.removeprefix(PREFIX)
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not imports.is_file(Path(folder, name)):
        raise InputError(
            f"{reference} stands for what a script passed to megarl as `{name}`, and no run "
            "directory holds that. Pass it again from Python, or name a file in its place."
        )
    return Path(folder, name)


def digest(reference: str) -> str:
    """A digest of the object's content, which is the same in every process."""
    with file_of(reference).open("rb") as file:
        return file.readline().decode().strip()


def load(reference: str) -> Any:
    _, _, pickled = imports.read_source(file_of(reference)).partition(b"\n")
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise InputError(
            f"`{reference.removeprefix(PREFIX)}` can't be rebuilt in another process: {error!r}. "
            "Define what it uses in the script itself, or in a module that can be imported."
        ) from None
