"""The two failures that the command line reports as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message names the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that started cannot go on. Exit status 1."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    choices = list(choices)
    begun = [choice for choice in choices if choice.startswith(word)]
    close = begun if len(begun) == 1 else difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]}?" if close else ""
