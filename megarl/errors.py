"""The failures that the command line reports as a message instead of a traceback."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path


class InputError(Exception):
    """Bad input. The message names the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that started cannot go on. Exit status 1."""


class DivergedError(RunError):
    """Too many gradients in a row were not finite. All ranks raise it at the same update."""


def check_writable(folder: Path, setting: str) -> None:
    """Refuses a folder that can neither be written nor made."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(
            f"{setting}: {existing} is not a folder that can be written. Name another."
        )


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    choices = list(choices)
    begun = [choice for choice in choices if choice.startswith(word)]
    close = begun if len(begun) == 1 else difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]}?" if close else ""
