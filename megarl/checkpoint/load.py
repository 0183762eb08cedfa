"""A checkpoint into the models of this layout, whichever layout wrote it."""

from collections.abc import Callable, Iterable

import torch

from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.models import Models, Part, parts, whole
from megarl.checkpoint.tensors import Reader
from megarl.errors import InputError, RunError


@torch.no_grad()
def load(checkpoint: Checkpoint, models: Models, advance: Callable[[], None]) -> None:
    """All ranks. Offloaded weights end up where they were. A missing reference stays as it is."""

    def fill(wanted: Iterable[Part]) -> None:
        for role, kind, box, tensor in wanted:
            reader.read(role, kind, box.name, box.offsets, tensor.view(box.sizes))
            advance()

    try:
        reader = Reader(checkpoint.path)
        _check_models(checkpoint, reader, models)
        for learner in models.learners:
            with learner.restoring(reader.roles[learner.role].adam_steps) as shards:
                fill(parts(learner.role, learner.network, shards, copies=True))
        if models.reference and "reference" in reader.roles:
            network, weights = models.reference
            with weights.changing():
                fill(parts("reference", network, whole(network), copies=True))
    except OSError as error:
        raise RunError(f"{checkpoint.path} could not be loaded: {error}") from None


def _check_models(checkpoint: Checkpoint, reader: Reader, models: Models) -> None:
    advice = "Use the settings that it was trained with, or another run.dir."
    for name, role in models.roles().items():
        if name not in reader.roles:
            if name == "reference":
                continue
            raise InputError(f"{checkpoint.path} has no {name}. {advice}")
        saved = reader.roles[name].shapes
        for tensor in role.shapes | saved:
            if (there := saved.get(tensor, "absent")) != (
                here := role.shapes.get(tensor, "absent")
            ):
                raise InputError(
                    f"{checkpoint.path} is of another model: the {name}'s {tensor} is {there} "
                    f"there, and {here} here. {advice}"
                )
