"""Users' reward functions: their three forms, and the keywords that each of them gets."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any

from megarl.config.reward import ARGUMENTS
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean
from megarl.rewards.response import Response

# Released functions must not see these, so only a parameter without a default gets one.
_CONTEXT: dict[str, Callable[[Response], Any]] = {
    "prompt": lambda response: response.row_prompt,
    "messages": lambda response: response.conversation,
    "row": lambda response: response.row.columns,
    "finish": lambda response: response.finish,
    "response_ids": lambda response: [int(token) for token in response.ids],
}
_BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)
_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
_ROW_ARGUMENTS = ("data_source", "ground_truth", "extra_info")
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class UserReward:
    """A function that scores one response. It gets the keywords that it names, or all by `**`."""

    takes_groups = False
    may_abstain = False  # by returning None for a response

    def __init__(self, function: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> None:
        """`label` names the function in messages."""
        self._function = function
        self._label = label
        self._kwargs = kwargs
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._parameters = _parameters(function)
        self._takes_all = _takes_all(self._parameters)
        self._named = [each.name for each in self._parameters if each.kind in _BY_NAME]
        self._required = [each.name for each in self._parameters if _is_required(each)]
        for name in self._required:
            if name not in self._named:
                raise InputError(
                    f"{label} takes {name} only by position. Remove the / from its signature."
                )
        self._check_signature()

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self._named

    def __call__(self, responses: Sequence[Response]) -> Any:
        offered = self._offer(responses) | dict(self._kwargs)
        return self._function(**{name: offered[name] for name in offered if self.takes(name)})

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a function that needs a column which is not among these."""

    def _offer(self, responses: Sequence[Response]) -> dict[str, Any]:
        (response,) = responses
        context = {name: _CONTEXT[name](response) for name in self._required if name in _CONTEXT}
        return _verl_arguments(response) | context

    def _check_signature(self) -> None:
        offered = [*ARGUMENTS, *_CONTEXT]
        self._require_only(offered)
        sees_row = any(map(self.takes, ARGUMENTS)) or _CONTEXT.keys() & self._required
        if self._parameters and not sees_row:
            raise InputError(
                f"{self._label} names nothing of a row or its response. {_it_may_take(offered)} "
                f"Give none of {', '.join(_CONTEXT)} a default."
            )

    def _require_only(self, offered: Collection[str]) -> None:
        known = [*offered, *self._kwargs]
        for name in self._required:
            if name == "environments" and name not in known:  # TRL's
                raise InputError(
                    f"{self._label} needs environments, which live in another process than "
                    "rewards. Move its code into the method get_reward of the environment's class."
                )
            if name not in known:
                raise InputError(
                    f"{self._label} needs {name}, which it would not get."
                    f"{did_you_mean(name, known)} {_it_may_take(offered)}"
                )


class BatchReward(UserReward):
    """verl's batch form: each of its four arguments is a list."""

    takes_groups = True

    def _offer(self, responses: Sequence[Response]) -> dict[str, Any]:
        arguments = [_verl_arguments(response) for response in responses]
        return {f"{name}s": [each[name] for each in arguments] for name in ARGUMENTS}

    def _check_signature(self) -> None:
        self._require_only(_BATCH_ARGUMENTS)


class TrlReward(UserReward):
    """TRL's form: prompts, completions and every column are lists."""

    takes_groups = True
    may_abstain = True

    def check_columns(self, columns: Collection[str]) -> None:
        self._require_only(list(dict.fromkeys([*_TRL_ARGUMENTS, *columns, *_ROW_ARGUMENTS])))

    def _offer(self, responses: Sequence[Response]) -> dict[str, Any]:
        rows = [_trl_row(response) for response in responses]
        # As in a table, a column that only other rows have is None here.
        names = dict.fromkeys([*(name for row in rows for name in row), *self._required])
        return {name: [row.get(name) for row in rows] for name in names}

    def _check_signature(self) -> None:
        """Any name may be a column, so `check_columns` decides."""


def user_reward(function: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> UserReward:
    """The function in the form that its parameters show.

    One that can be called with a single response, as the first release called it, still is.
    """
    parameters = _parameters(function)
    sees_one = _takes_all(parameters) or any(each.name == "solution_str" for each in parameters)
    for parameter in parameters:
        if parameter.name in kwargs or (sees_one and not _is_required(parameter)):
            continue
        if parameter.name == "completions":
            return TrlReward(function, label, kwargs)
        if parameter.name == "solution_strs":
            return BatchReward(function, label, kwargs)
    return UserReward(function, label, kwargs)


def _verl_arguments(response: Response) -> dict[str, Any]:
    return _of_row(response.row) | {"solution_str": response.text}


def _of_row(row: Row) -> dict[str, Any]:
    return {
        "data_source": row.data_source,
        "ground_truth": row.ground_truth,
        "extra_info": dict(row.extra_info),
    }


def _trl_row(response: Response) -> dict[str, Any]:
    """A response's item in each list. A prompt that is a string has a string as its completion."""
    row = response.row
    is_chat = not isinstance(row.prompt, str)
    columns = {str(name): value for name, value in row.columns.items() if name != "prompt"}
    return {
        **_of_row(row),
        **columns,
        "prompts": response.prompt if is_chat else row.prompt,
        "completions": response.completion if is_chat else response.text,
        "completion_ids": _CONTEXT["response_ids"](response),
    }


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a compiled function may have no signature
        return [Parameter("keywords", Parameter.VAR_KEYWORD)]


def _takes_all(parameters: Sequence[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _is_required(parameter: Parameter) -> bool:
    is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return parameter.default is Parameter.empty and not is_variadic


def _it_may_take(offered: Collection[str]) -> str:
    return f"It may take any of {', '.join(offered)}, and the keys of reward.kwargs."
