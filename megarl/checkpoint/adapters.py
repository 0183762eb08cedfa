"""The actor in a checkpoint that holds only adapters."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megarl.checkpoint.as_model import model_folder
from megarl.checkpoint.folder import MODEL, Checkpoint
from megarl.checkpoint.state import saved_config
from megarl.checkpoint.tensors import Reader
from megarl.errors import InputError
from megarl.models.adapters import Adapter, Adapters
from megarl.models.folder import carried_files, weight_files
from megarl.models.merged import MergedFiles
from megarl.models.spec import read_spec
from megarl.models.stored import StoredWeights, weights_digest


def saved_adapters(checkpoint: Checkpoint) -> Adapters:
    """The actor's. Empty if the whole model trained."""
    actor = checkpoint.state.get("identity", {}).get("adapters", {}).get("actor")
    return (
        {module: Adapter(*fields) for module, fields in actor["modules"].items()} if actor else {}
    )


def read_factor(reader: Reader, name: str) -> Tensor:
    shape = reader.roles["actor"].shapes[name]
    factor = torch.empty(shape)
    reader.read("actor", "weight", name, [0] * len(shape), factor)
    return factor


def base_model(checkpoint: Checkpoint, moved_to: str | None) -> tuple[str, str | None]:
    """The path and the revision of the model under the actor's adapters."""
    model = saved_config(checkpoint.state).model
    if moved_to is None:
        return model.path, model.revision
    folder = Path(moved_to).expanduser()
    return str(folder.absolute()) if folder.is_dir() else moved_to, None


def merged_actor(
    checkpoint: Checkpoint, reader: Reader, dtype: str, moved_to: str | None
) -> tuple[MergedFiles, StoredWeights]:
    """The actor's weights for an export in `dtype`, and the base's carried tensors."""
    path, revision = base_model(checkpoint, moved_to)
    spec = read_spec(checkpoint.path / MODEL, max_tokens=1)
    advice = "Write a whole model with `megarl export --base`, or only them with --adapter."
    try:
        folder = model_folder(path, weights=True, revision=revision)
        base = weight_files(folder, spec)
    except InputError as error:
        reason = str(error).removeprefix("model.path: ")
        raise InputError(
            f"{checkpoint.path} holds adapters, whose base can't be read: {reason} {advice}"
        ) from None
    if weights_digest(base) != checkpoint.state["identity"]["adapters"]["actor"]["base"]:
        raise InputError(
            f"{checkpoint.path} holds adapters, and {path} is not the model that they were "
            f"trained on. {advice}"
        )
    # In the precision that it trained in, the export is the model that the engines had.
    precision = (
        getattr(torch, dtype) if dtype == reader.roles["actor"].trained_in else torch.float32
    )
    read = partial(read_factor, reader)
    merged = MergedFiles(spec, base, saved_adapters(checkpoint), read, precision)
    return merged, carried_files(folder, spec)
