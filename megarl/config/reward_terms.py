"""A reward that is a weighted sum of several functions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from megarl.config.section import Section

_FORM = "[builtin:math, {function: style.py:score, weight: 0.2, name: style}]"


class Term(Section):
    """An item in a list of reward functions."""

    function: str
    weight: float = 1.0
    name: str | None = None  # in the metrics. None: the function's own


Choice = str | list[Term]


class Part(NamedTuple):
    """One of the functions that score a source's rows."""

    reference: str | None  # None: the source's own built-in reward
    weight: float = 1.0
    name: str = ""  # empty for a function that stands in no list


def read_choice(value: Any, key: str) -> Choice:
    """A setting's value as a reference or a list of terms. `key` is the setting."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value:
        raise ValueError(
            f"{key} is {value!r}, but must be builtin:NAME or file.py:name, with no space after "
            f"the colon, or a list like {_FORM}."
        )
    return [_read_term(item, key) for item in value]


def _read_term(item: Any, key: str) -> Term:
    try:
        term = Term.model_validate({"function": item} if isinstance(item, str) else item)
    except ValueError:
        raise ValueError(f"{key} has the item {item!r}, but must be like {_FORM}.") from None
    return term


def parts_of(choice: Choice | None) -> list[Part]:
    """A choice's functions. Those of a list each have a name of their own."""
    if not isinstance(choice, list):
        return [Part(choice or None)]
    parts: list[Part] = []
    for place, term in enumerate(choice, 1):
        name = term.name or Path(term.function.rpartition(":")[2]).stem
        while any(part.name == name for part in parts):
            name += f"_{place}"
        parts.append(Part(term.function, term.weight, name))
    return parts


def map_references(choice: Choice | None, change: Callable[[str], str]) -> Any:
    """A choice as plain data, with each of its references changed."""
    if not isinstance(choice, list):
        return change(choice) if choice else choice
    return [term.model_dump() | {"function": change(term.function)} for term in choice]
