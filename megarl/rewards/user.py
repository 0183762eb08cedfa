"""Users' reward functions, and the keywords that each of them gets."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from megarl.config.reward import ARGUMENTS
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean

_LIST_FORMS = {"completions": "TRL's form", "solution_strs": "verl's batch form"}
_OFFERED = f"A reward takes any of {', '.join(ARGUMENTS)}, and the keys of reward.kwargs."


class UserReward:
    """A function that scores one response. It gets the keywords that it names, or all by `**`."""

    def __init__(self, function: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> None:
        """`label` names the function in messages."""
        self._function = function
        self._kwargs = kwargs
        self.keywords = _choose_keywords(function, label, [*ARGUMENTS, *kwargs])

    def __call__(self, row: Row, response: str) -> Any:
        offered = {
            "data_source": row.data_source,
            "solution_str": response,
            "ground_truth": row.ground_truth,
            "extra_info": dict(row.extra_info),
            **self._kwargs,
        }
        return self._function(**{name: offered[name] for name in self.keywords})


def _choose_keywords(function: Callable[..., Any], label: str, offered: list[str]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled function may have no signature
        return offered
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    is_blind = not takes_all and all(parameter.name != "solution_str" for parameter in parameters)
    named = []
    for parameter in parameters:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in offered and parameter.kind is not parameter.POSITIONAL_ONLY:
            named.append(name)
        elif parameter.default is parameter.empty or (name in _LIST_FORMS and is_blind):
            raise InputError(f"{label} {_why_refused(name, parameters, offered)} {_OFFERED}")
    if takes_all:
        return offered
    if parameters and not set(named) & set(ARGUMENTS):
        raise InputError(f"{label} names nothing of a row or its response. {_OFFERED}")
    return named


def _why_refused(name: str, parameters: Iterable[inspect.Parameter], offered: list[str]) -> str:
    for parameter in parameters:
        if parameter.name in _LIST_FORMS:
            return (
                f"takes {parameter.name}, as in {_LIST_FORMS[parameter.name]}, but megarl scores "
                "one response at a time. Name a function that calls it with lists of one."
            )
    if name in offered:
        return f"takes {name} only by position. Remove the / from its signature."
    return f"needs {name}, which it would not get.{did_you_mean(name, offered)}"
