"""Users' own functions, named in a setting as `file.py:name` or `package.module:name`."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.config import imports, objects, user_code
from megarl.errors import InputError, did_you_mean

BUILTIN = "builtin:"
_FORMS = "Write file.py:name or package.module:name."


def is_users(reference: str) -> bool:
    """Whether a setting names a user's function, and not a built-in one."""
    if reference.startswith(BUILTIN):
        return False
    return ":" in reference or reference.endswith(".py")


def anchor(reference: str) -> str:
    """A file's reference with an absolute path. Any other reference stays as it is."""
    place, name = _split(reference)
    if is_users(reference) and place.endswith(".py"):
        return f"{_absolute(place)}:{name}"
    return reference


def source_files(reference: str) -> list[Path]:
    """A function's file, then the user's own files that it imports, directly or through others.

    Imports inside functions count. The standard library and installed packages don't. A built-in
    has no files, and nor has a reference to something that doesn't exist. No file is run.
    """
    if not is_users(reference):
        return []
    if objects.is_object(reference):
        return [objects.file_of(reference)]
    place, _ = _split(reference)
    if place.endswith(".py"):
        path = _absolute(place)
        return imports.own_files(path, imports.root_of(path)) if imports.is_file(path) else []
    if not _is_module_name(place):
        return []
    _search_working_directory()
    files = imports.usual_files(place)[::-1]
    starts = files[:1] + [file for file in files[1:] if not imports.is_library(file)]
    return list(dict.fromkeys(file for start in starts for file in imports.own_files(start, None)))


def load_name(reference: str, key: str) -> Any:
    """What a reference names. `key` is the setting, for messages."""
    if objects.is_object(reference):
        return objects.load(reference)
    place, name = _split(reference)
    module = _import(place, key)
    if not hasattr(module, name):
        hint = did_you_mean(name, vars(module))
        raise InputError(f"{key}: {place} has no function or class {name}.{hint}")
    return getattr(module, name)


def load_callable(reference: str, key: str) -> Callable[..., Any]:
    """The function that a reference names, plain or async."""
    function: Callable[..., Any] = load_name(reference, key)
    if not callable(function):
        place, name = _split(reference)
        raise InputError(f"{key}: {place} has no function {name}.")
    return function


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """The plain function that a reference names."""
    function = load_callable(reference, key)
    _, name = _split(reference)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):
        raise InputError(
            f"{key}: {name} is async, and megarl calls only plain functions. "
            "Name a plain one that calls it with asyncio.run."
        )
    return function


def _split(reference: str) -> tuple[str, str]:
    """The file or module, and the function's name, which defaults to verl's."""
    if reference.endswith(".py") or ":" not in reference:
        return reference, "compute_score"
    place, _, name = reference.rpartition(":")
    return place, name


def _absolute(file: str) -> Path:
    return Path(file).expanduser().resolve()


def _is_module_name(place: str) -> bool:
    return not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))


def _search_working_directory() -> None:
    """`python -m megarl` finds modules there, so the `megarl` command must too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _import(place: str, key: str) -> ModuleType:
    is_module = _is_module_name(place)
    path = _absolute(place)
    if not is_module and not (place.endswith(".py") and imports.is_file(path)):
        raise InputError(f"{key}: {path} is no Python file. {_FORMS}")
    try:
        if not is_module:
            return user_code.import_file(path)
        _search_working_directory()
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if is_module and f"{place}.".startswith(f"{missing}."):
            raise InputError(
                f"{key}: no module {missing} is installed or in the working directory. {_FORMS}"
            ) from None
        reason = user_code.readable("".join(traceback.format_exception_only(error)).strip())
        raise InputError(f"{key}: {place} fails to import: {reason}") from None
