"""A digest of a function's code and of the values that it captures.

A resume compares it. A pickle would not do: it holds file names, line numbers and random ids.
"""

import contextlib
import dis
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any


def fingerprint(value: Any) -> str:
    home = getattr(_unwrapped(value), "__module__", None)
    text = "\0".join(_describe(value, home, ()))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _unwrapped(value: Any) -> Any:
    return _unwrapped(value.func) if isinstance(value, functools.partial) else value


def _describe(value: Any, home: str | None, parents: tuple[int, ...]) -> Iterator[str]:
    """Code from the module `home` counts by its content, and other code by its name."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted("\0".join(_describe(item, home, parents)) for item in value)
    elif id(value) not in parents:
        yield type(value).__name__
        for part in _parts(value, home):
            yield from _describe(part, home, (*parents, id(value)))


def _parts(value: Any, home: str | None) -> list[Any]:
    is_own = getattr(value, "__module__", None) == home
    match value:
        case list() | tuple():
            return list(value)
        case dict():
            return list(value.items())
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType() if is_own:
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _captured(value)]
        case type() if is_own:
            return [item for item in vars(value).values() if isinstance(item, FunctionType)]
        case FunctionType() | type():
            return [value.__qualname__]
        case _ if is_own:
            return [type(value), getattr(value, "__dict__", None)]
    return []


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
