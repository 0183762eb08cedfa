"""A function's JSON schema, and checking a call's arguments against its hints."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable
from types import GenericAlias
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from megarl.data.messages import function_of
from megarl.data.row import Tools
from megarl.errors import InputError

_LATER_SECTION = re.compile(r"\n\s*(?:Returns|Raises):|\Z")
_END_OF_SENTENCE = re.compile(r"[.!](?: |$)")
_CACHED_FUNCTIONS = 1024


def schemas_of(tools: Any) -> Tools | None:
    """Tools in OpenAI's form, from a list of functions and schemas."""
    if not tools:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError("The tools must be a list of functions or JSON schemas.")
    return [schema_of(tool) if callable(tool) else _checked_schema(tool) for tool in tools]


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The schema that a function's hints and Google-style docstring give."""
    inner = inspect.unwrap(function)  # of a decorator such as `functools.cache`
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)):
        raise InputError(f"The tool {function!r} must be a function or a method. Call it from one.")
    return _schema(getattr(function, "__func__", function))


def bound_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the function's hints want them. A TypeError says what is wrong."""
    signature = inspect.signature(function)
    signature.bind(**arguments)
    adapters = _adapters(getattr(function, "__func__", function))
    converted = dict(arguments)
    for name, value in arguments.items():
        if name in adapters and value is not signature.parameters[name].default:  # `a: int = None`
            try:
                (converted[name],) = adapters[name].validate_python([value])
            except ValidationError as error:
                raise TypeError(f"{name}: {error.errors()[0]['msg']}") from None
    return converted


def name_of(schema: dict[str, Any]) -> str:
    return function_of(schema)["name"]


def _checked_schema(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict) or not isinstance(function_of(schema).get("name"), str):
        raise InputError('A tool must be like {"type": "function", "function": {"name": ...}}.')
    return json.loads(json.dumps(schema))  # a copy, which its owner can't change


@functools.lru_cache(_CACHED_FUNCTIONS)
def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    parameters = inspect.signature(function).parameters.values()
    if any(one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY) for one in parameters):
        raise InputError(f"The tool {function.__name__} must name each argument, with no * or /.")
    try:
        return get_json_schema(_with_described_arguments(function))
    except Exception as error:  # transformers' own exceptions, and those of evaluating hints
        cause = _END_OF_SENTENCE.split(str(error))[0]
        raise InputError(
            f"The tool {function.__name__} has no schema: {cause}. Give it a docstring whose "
            "`Args:`, if any, lists every argument, and give each a hint that JSON can hold."
        ) from None


def _with_described_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers wants a line on each argument. With no `Args:`, each gets its own name."""
    doc = inspect.getdoc(function)
    if not doc or "Args:" in doc:
        return function
    lines = [f"\n    {name}: {name}" for name in inspect.signature(function).parameters]
    section = "\n\nArgs:" + "".join(lines) + "\n"

    @functools.wraps(function)
    def described() -> None: ...

    described.__doc__ = _LATER_SECTION.sub(lambda later: section + later[0], doc, count=1)
    return described


@functools.lru_cache(_CACHED_FUNCTIONS)
def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    hints = typing.get_type_hints(function)
    hints.pop("return", None)
    settings = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    # In a list, since a class with settings of its own would refuse these.
    lists: dict[str, Any] = {name: GenericAlias(list, hint) for name, hint in hints.items()}
    return {name: TypeAdapter(hint, config=settings) for name, hint in lists.items()}
