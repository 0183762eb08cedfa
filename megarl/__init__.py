"""Reinforcement learning for language models, on Megatron-core and vLLM."""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError, RunError

if TYPE_CHECKING:
    from megarl import events
    from megarl.api import Run, evaluate, export, train

__all__ = ["InputError", "Run", "RunError", "evaluate", "events", "export", "train"]
__version__ = "0.1.0.dev0"


def __getattr__(name: str) -> Any:
    """The API is imported at its first use, since every rank and reward worker imports this."""
    if name == "events":
        return importlib.import_module("megarl.events")
    if name in __all__:
        return getattr(importlib.import_module("megarl.api"), name)
    raise AttributeError(f"module 'megarl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
