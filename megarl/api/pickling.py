"""A script's functions, callbacks and rows, as files that another process can load."""

import hashlib
import pickle
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from megarl.api.fingerprint import fingerprint
from megarl.config import objects
from megarl.errors import InputError


def store_code(value: Any, folder: Path, name: str) -> str:
    """Stores a function, an object or a list of them, and returns its reference."""
    with ExitStack() as stack:
        for module in _unreachable_modules(value if isinstance(value, list) else [value]):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = cloudpickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"`{name}` can't be sent to another process: {error}. Create locks, files and "
                "clients where they are first used, inside the function or method."
            ) from None
    return objects.store(folder, name, pickled, fingerprint(value))


def _unreachable_modules(values: Iterable[object]) -> set[ModuleType]:
    """The modules of these values that were loaded by hand, so that no name would find them."""
    modules = set()
    for value in values:
        name = getattr(value, "__module__", None) or ""
        top = name.partition(".")[0]
        is_usual = top in sys.stdlib_module_names or PathFinder.find_spec(top)
        if name in sys.modules and not is_usual:
            modules.add(sys.modules[name])
    return modules


def store_rows(rows: Any, folder: Path, name: str) -> str:
    """Stores a list of rows or a Hugging Face `Dataset`, and returns its reference."""
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"{name} must be a list of rows or a Dataset, and is a {type(rows).__name__}. "
            "Choose one split of a DatasetDict, and name a file in data.train or data.val."
        )
    records = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise InputError(
                f'{name}, row {number} is {row!r:.80}, but must be a dict like {{"prompt": ..., '
                '"answer": ...}. For a DataFrame, pass frame.to_dict("records").'
            )
        records.append(_plain(row))
    is_arrow = hasattr(rows, "features")  # which pads a column's structs with nulls
    try:
        pickled = pickle.dumps((records, is_arrow))
    except Exception as error:
        raise InputError(f"{name} holds more than data: {error}. Use plain values.") from None
    return objects.store(folder, name, pickled, hashlib.sha256(pickled).hexdigest())


def _plain(value: Any) -> Any:
    """The value with Python's lists and numbers in place of tuples, arrays and tensors."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value
