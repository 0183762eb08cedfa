"""A run's directory, or one of its checkpoints, named as a model to start from."""

import sys
from pathlib import Path

from megarl.cache import cached_folder
from megarl.checkpoint.folder import MODEL, Checkpoint, holds_checkpoints, list_steps, verify
from megarl.checkpoint.manifest import MANIFEST, DamagedError
from megarl.errors import InputError


def newest_checkpoint(path: str) -> Path | None:
    """The checkpoint that a model's path stands for. None for a Hugging Face model."""
    folder = Path(path).expanduser()
    if not holds_checkpoints(folder):
        return None
    found = list_steps(folder / "checkpoints") or list_steps(folder)
    return _verified(found[0][1] if found else folder, checksums=False).path


def checkpoint_model(checkpoint: Path, weights: bool) -> Path:
    """Its actor as a Hugging Face folder. Only with `weights` must one be written, once."""
    if not weights:
        return checkpoint / MODEL

    def write(folder: Path) -> None:
        from megarl.checkpoint.export import export  # brings torch

        print(f"exporting {checkpoint} to the cache, once", file=sys.stderr, flush=True)
        export(_verified(checkpoint, checksums=True), folder)

    return cached_folder("model", (checkpoint / MANIFEST).read_bytes(), write)


def _verified(path: Path, checksums: bool) -> Checkpoint:
    try:
        return verify(path, checksums=checksums)
    except DamagedError as error:
        raise InputError(
            f"model.path: {path} is no whole checkpoint: {error}. Name another checkpoint."
        ) from None
