"""`state.json`: what a checkpoint holds beside its tensors.

An earlier release wrote fewer fields and settings. Whatever is missing has its default.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from pydantic import ValidationError

from megarl.config.load import merge
from megarl.config.schema import Config
from megarl.errors import InputError

State = dict[str, Any]  # as JSON holds it


class Stateful(Protocol):
    """A part of the trainer that resumes. Its keys are its own among all parts."""

    def state(self) -> State:
        """A copy of its state, because a signal saves it from another thread."""

    def restore(self, state: State) -> None:
        """Takes up a saved state, which has every key that `state` gives."""


def collect(parts: Iterable[Stateful]) -> State:
    """The states of all parts, as one."""
    return {key: value for part in parts for key, value in part.state().items()}


def restore(parts: Iterable[Stateful], saved: State) -> None:
    """Restores each part. What `saved` lacks stays as it is in a new run."""
    for part in parts:
        fresh = part.state()
        part.restore(merge(fresh, {key: saved[key] for key in fresh if key in saved}))


def saved_config(state: Mapping[str, Any]) -> Config:
    """The settings that the checkpoint's run asked for."""
    try:
        return Config.model_validate(state["config"])
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"The checkpoint has settings that this megarl doesn't take ({key}). Upgrade megarl."
        ) from None
