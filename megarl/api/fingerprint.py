"""A digest of a function's code and of the values that it captures.

A resume compares it. A pickle would not do: it holds file names, line numbers and random ids.
"""

import argparse
import contextlib
import dataclasses
import dis
import functools
import hashlib
import re
from collections.abc import Iterator
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np


def fingerprint(value: Any) -> str:
    home = getattr(_unwrapped(value), "__module__", None) or "__main__"
    return _digest(value, home, seen={})


def _unwrapped(value: Any) -> Any:
    return _unwrapped(value.func) if isinstance(value, functools.partial) else value


def _digest(value: Any, home: str, seen: dict[int, tuple[Any, str]]) -> str:
    """Code from the script or the module `home` counts by its content, other code by its name.

    `seen` has each value that was met, so that its id stays its own, and its digest.
    """
    if isinstance(value, str | bytes | Number | range | PurePath | None):
        return _hash([repr(value)])
    if id(value) not in seen:
        seen[id(value)] = (value, "a cycle")
        if isinstance(value, set | frozenset):
            digests = sorted(_digest(item, home, seen) for item in value)
        else:
            digests = [_digest(part, home, seen) for part in _parts(value, home)]
        seen[id(value)] = (value, _hash([type(value).__name__, *digests]))
    return seen[id(value)][1]


def _hash(texts: list[str]) -> str:
    data = "\0".join(texts).encode(errors="backslashreplace")
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _parts(value: Any, home: str) -> list[Any]:
    is_own = getattr(value, "__module__", None) in (home, "__main__")
    match value:
        case list() | tuple():
            return list(value)
        case dict():
            return list(value.items())
        case re.Pattern():
            return [value.pattern, value.flags]
        case np.ndarray() if value.dtype.hasobject:
            return [value.tolist()]
        case np.ndarray():
            return [value.shape, value.dtype.str, hashlib.blake2b(value.tobytes()).digest()]
        case Enum():
            return [value.name, value.value]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType() if is_own:
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _captured(value)]
        case type() if is_own:
            return [value.__bases__, _members(value)]
        case FunctionType() | type():
            return [value.__qualname__]
        case _ if is_own or isinstance(value, SimpleNamespace | argparse.Namespace):
            return [type(value), getattr(value, "__dict__", None)]
        case _ if dataclasses.is_dataclass(value):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []  # such as a client, whose state differs in every process


def _members(kind: type) -> list[Any]:
    """A class's methods and constants, without Python's own notes on it."""
    return [
        (name, item)
        for name, item in vars(kind).items()
        if isinstance(item, FunctionType) or not name.startswith("__")
    ]


def _captured(function: FunctionType) -> list[Any]:
    """The values of its closure, and of the globals that it names."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    names = dict.fromkeys(_names(function.__code__))
    return values + [function.__globals__[name] for name in names if name in function.__globals__]


def _names(code: CodeType) -> Iterator[str]:
    """The globals that the code reads, with those of its comprehensions and inner functions."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
