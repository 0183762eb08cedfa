"""Whether an async agent uses the blocking OpenAI client, and so can't share an event loop."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

_CLIENTS = {"OpenAI", "AzureOpenAI"}


def uses_blocking_client(function: Any) -> bool:
    """Whether a function names such a client, or leads to one through its own module's code."""
    module = getattr(_unwrapped(function), "__module__", None)
    pending = [function]
    seen = {}  # by id. It keeps them alive, so that no id is used twice
    while pending:
        value = _unwrapped(pending.pop())
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = value if inspect.isclass(value) else type(value)
        if any(base.__name__ in _CLIENTS for base in kind.__mro__):
            return True
        if inspect.isfunction(value) and value.__module__ == module:
            names = set(_names(value.__code__))
            if names & _CLIENTS:  # as in `openai.OpenAI`
                return True
            pending += [value.__globals__[name] for name in names & value.__globals__.keys()]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # its variable has no value yet
                    pending.append(cell.cell_contents)
        elif kind.__module__ == module:
            pending += [*vars(kind).values(), *getattr(value, "__dict__", {}).values()]
    return False


def _unwrapped(value: Any) -> Any:
    if isinstance(value, partial):
        return _unwrapped(value.func)
    return value.__self__ if inspect.ismethod(value) else value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
