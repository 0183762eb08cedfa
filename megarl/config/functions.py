"""Users' own functions, named in a setting as `file.py:name`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from megarl.errors import InputError, did_you_mean


def split_function(reference: str) -> tuple[Path, str]:
    """`file.py:name`. The name defaults to verl's."""
    file, name = (reference, "compute_score")
    if not reference.endswith(".py") and ":" in reference:
        file, name = reference.rsplit(":", 1)
    return Path(file).expanduser().resolve(), name


def load_function(reference: str, key: str, keywords: Collection[str] | None) -> Callable[..., Any]:
    """`key` is the setting, for messages. The function must take `keywords`, if any are given."""
    path, name = split_function(reference)
    spec = importlib.util.spec_from_file_location(f"megarl_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{key}: {path} is no Python file. Write file.py:name.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        reason = "".join(traceback.format_exception_only(error)).strip()
        raise InputError(f"{key}: {path} fails to import: {reason}") from None
    function = getattr(module, name, None)
    if not callable(function) or inspect.iscoroutinefunction(function):
        hint = did_you_mean(name, vars(module).keys() - {name})
        raise InputError(f"{key}: {path} has no plain function {name}.{hint}")
    if keywords is None:
        return function
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(
            f"{key}: {name} must take the keywords {', '.join(keywords)} ({error})."
        ) from None
    return function
