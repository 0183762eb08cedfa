"""The values of a record's fields, in the forms that JSON, tables and parquet give them."""

import ast
import json
from contextlib import suppress
from typing import Any

from megarl.errors import InputError


class Malformed(InputError):
    """A fault in a record. Its message goes on from the file and line, which the catcher knows."""


def decoded(value: Any) -> Any:
    """A list or an object that a table holds as text: JSON, or Python's spelling from pandas."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return value


def is_nan(value: Any) -> bool:
    """Whether this is how pandas writes an empty cell."""
    return isinstance(value, float) and value != value


def is_empty(value: Any) -> bool:
    """Whether a value says nothing: null, blank text, or a list or an object of such values."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return value is None or is_nan(value)


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """A value without its null fields at any depth, but for those named in `keep`.

    Parquet gives each struct of a column the fields of all the others, as nulls.
    """
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        return {
            name: without_nulls(item, keep)
            for name, item in value.items()
            if item is not None or name in keep
        }
    return value
