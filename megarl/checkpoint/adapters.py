"""The actor in a checkpoint that holds only adapters."""

from functools import partial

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


def merged_actor(
    checkpoint: Checkpoint, reader: Reader, dtype: str
) -> tuple[MergedFiles, StoredWeights]:
    """The actor's weights for an export in `dtype`, and the base's carried tensors."""
    model = saved_config(checkpoint.state).model
    spec = read_spec(checkpoint.path / MODEL, max_tokens=1)
    advice = "Put that model back, or export only the adapters with --adapter."
    try:
        folder = model_folder(model.path, weights=True, revision=model.revision)
        base = weight_files(folder, spec)
    except InputError as error:
        raise InputError(
            f"{checkpoint.path} holds adapters, whose base {model.path} can't be read ({error}) "
            + advice
        ) from None
    if weights_digest(base) != checkpoint.state["identity"]["adapters"]["actor"]["base"]:
        raise InputError(
            f"{checkpoint.path} holds adapters, and {model.path} is no longer the model that they "
            f"were trained on. {advice}"
        )
    # In the precision that it trained in, the export is the model that the engines had.
    precision = (
        getattr(torch, dtype) if dtype == reader.roles["actor"].trained_in else torch.float32
    )
    read = partial(read_factor, reader)
    merged = MergedFiles(spec, base, saved_adapters(checkpoint), read, precision)
    return merged, carried_files(folder, spec)
