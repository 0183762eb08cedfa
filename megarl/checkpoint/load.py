"""Loading a checkpoint into the models of this layout, whichever layout wrote it."""

from collections.abc import Callable, Iterable, Mapping

import torch

from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.models import frozen_shards, shard_parts, stored_form
from megarl.checkpoint.tensors import Reader
from megarl.errors import InputError, RunError
from megarl.models.ownership import held
from megarl.training.host_adam import Shard
from megarl.training.role import Role

_ADVICE = "Use the settings that it was trained with, or another run.dir."


@torch.no_grad()
def load(
    checkpoint: Checkpoint, roles: Mapping[str, Role], on_progress: Callable[[], None]
) -> None:
    """Fills the roles from the checkpoint, on all ranks. Offloaded weights end up where they were.

    A frozen role that the checkpoint lacks stays as it is.
    """

    def fill(role_name: str, shards: Iterable[Shard]) -> None:
        network = roles[role_name].network
        for part in shard_parts(role_name, network, shards, held, reader.roles[role_name]):
            box = part.box
            reader.read(role_name, part.kind, box.name, box.offsets, part.tensor.view(box.sizes))
            on_progress()

    try:
        reader = Reader(checkpoint.path)
        _check_roles(checkpoint, reader, roles)
        for name, role in roles.items():
            if role.learner:
                with role.learner.restoring(reader.roles[name].adam_steps) as shards:
                    fill(name, shards)
            elif name in reader.roles:
                with role.weights.changing():
                    fill(name, frozen_shards(role.network))
                role.replaced = True
    except OSError as error:
        raise RunError(f"{checkpoint.path} could not be loaded: {error}") from None


def _check_roles(checkpoint: Checkpoint, reader: Reader, roles: Mapping[str, Role]) -> None:
    """Refuses a checkpoint that lacks a trained role, or has tensors of other shapes."""
    for name, role in roles.items():
        if name not in reader.roles:
            if role.learner:
                raise InputError(f"{checkpoint.path} has no {name}. {_ADVICE}")
            continue
        saved = reader.roles[name].shapes
        wanted = stored_form(role).shapes
        for tensor in wanted | saved:
            there = saved.get(tensor, "absent")
            here = wanted.get(tensor, "absent")
            if there != here:
                raise InputError(
                    f"{checkpoint.path} is of another model: the {name}'s {tensor} is {there} "
                    f"there, and {here} here. {_ADVICE}"
                )
