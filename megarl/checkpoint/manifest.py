"""A checkpoint's manifest: its format, step and score, and each file's size and checksum."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.checkpoint.disk import FileRecord, write_file
from megarl.errors import InputError

FORMAT = 1
MANIFEST = "manifest.json"
Files = dict[str, FileRecord]  # by the path within the checkpoint


class DamagedError(Exception):
    """A checkpoint is not as it was written. The message says what is wrong with it."""

    @classmethod
    def from_os_error(cls, error: OSError, checkpoint: Path) -> "DamagedError":
        name = os.path.relpath(error.filename, checkpoint) if error.filename else "a file"
        if isinstance(error, FileNotFoundError):
            return cls(f"{name} is missing")
        return cls(f"{name} can't be read ({error.strerror})")


def write_manifest(
    path: Path, step: int, score: float | None, roles: Iterable[str], files: Files
) -> None:
    """Writes the manifest of the checkpoint at `path`."""
    manifest = {"format": FORMAT, "step": step, "score": score, "roles": [*roles], "files": files}
    manifest["crc32"] = _own_checksum(manifest)
    write_file(path / MANIFEST, [json.dumps(manifest, indent=1).encode()])


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest of the checkpoint at `path`, if it is undamaged and of a known format."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
    except OSError as error:
        raise DamagedError.from_os_error(error, path) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None

    # Every format has this checksum, so that damage is never taken for a newer format.
    recorded = manifest.pop("crc32", None)
    if recorded != _own_checksum(manifest):
        raise DamagedError(f"{MANIFEST} has changed since it was written (wrong checksum)")
    if is_newer:
        raise InputError(
            f"{path} has checkpoint format {manifest['format']}, and this megarl reads format "
            f"{FORMAT}. Upgrade megarl."
        )
    return manifest


def _own_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
