"""A run's directory, or one of its checkpoints, named as a model to start from."""

import sys
from pathlib import Path

from megarl.builtin import tiny_model
from megarl.cache import cached_folder
from megarl.checkpoint.folder import MODEL, Checkpoint, holds_checkpoints, list_steps, verify
from megarl.checkpoint.manifest import MANIFEST, DamagedError
from megarl.errors import InputError
from megarl.models.folder import find_model


def model_folder(path: str, weights: bool = False, revision: str | None = None) -> Path:
    """The Hugging Face folder of a model's path. Only with `weights` must it hold them."""
    if path in tiny_model.CONFIGS:
        return tiny_model.tiny_model(path)
    checkpoint = newest_checkpoint(path)
    if checkpoint:
        return checkpoint_model(checkpoint, weights)
    return find_model(path, weights, revision)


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
