"""Environments of three kinds behind one interface: megarl's own, TRL's and skyrl-gym's."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

from megarl.agents.episode import Episode
from megarl.agents.messages import checked
from megarl.agents.schemas import schema_of
from megarl.agents.threads import Lane
from megarl.agents.tools import FunctionTool, Tool
from megarl.data.image import image_message, is_picture, read_image
from megarl.data.rendering import Chat
from megarl.data.row import SYSTEM_ROLES, Messages
from megarl.data.values import Malformed
from megarl.errors import InputError
from megarl.rewards.score import as_number

_CLOSE_S = 10.0  # how long an episode waits for `close`, which then goes on without it
_closing: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class Step(NamedTuple):
    """An environment's answer to a turn."""

    observation: Messages
    done: bool


class Environment:
    """One episode's instance of a user's class. Its plain methods all run in one thread."""

    # The methods that the class must have, each with its argument. None: it gets keywords.
    methods: ClassVar[dict[str, str | None]] = {"reset": "row", "step": "text"}

    def __init__(
        self, factory: Callable[..., Any], kwargs: dict[str, Any], episode: Episode
    ) -> None:
        self._episode = episode
        self._lane = Lane()
        build = partial(factory, **self.arguments(copy.deepcopy(kwargs)))
        # A task of its own, so that an instance that comes after the time limit is still closed.
        self._building = asyncio.create_task(self._timed("__init__", build))

    @classmethod
    def check(cls, factory: Any, kwargs: dict[str, Any], label: str) -> None:
        """Refuses a class that lacks a method, or that doesn't take these arguments."""
        if not callable(factory):
            raise InputError(f"{label} must be a class.")
        if inspect.isclass(factory):
            for method, argument in cls.methods.items():
                _check_method(factory, method, argument, label)
        try:
            inspect.signature(factory).bind(**kwargs)
        except TypeError as error:
            raise InputError(
                f"{label} can't be built: {error}. Correct rollout.environment_kwargs."
            ) from None

    def arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The constructor's keywords."""
        return kwargs

    async def start(self) -> Messages:
        """The episode's first messages."""
        prompt = await self._call("reset", self._episode.row)
        messages = self._episode.messages
        self._earn(0.0)
        if prompt is None:
            return messages
        if isinstance(prompt, str):  # it takes the place of all but the system prompt
            return [one for one in messages if one["role"] in SYSTEM_ROLES] + _as_messages(prompt)
        return Chat(_as_messages(prompt), self._episode.context.data.system_prompt or "").messages

    def tools(self) -> list[Tool]:
        return []

    async def step(self, text: str) -> Step:
        result = await self._call("step", text)
        is_triple = isinstance(result, tuple | list) and len(result) == 3
        if not is_triple or isinstance(result[2], float | dict):  # a reward or an info, misplaced
            raise InputError(f"step must return (observation, reward, done), not {result!r:.200}.")
        observation, reward, done = result
        self._earn(reward)
        return Step([], True) if done else Step(_as_messages(observation), False)

    async def finish(self) -> None:
        """Collects what the instance has to say after the last turn."""

    async def close(self) -> None:
        """Calls the instance's `close`. A failure is counted, and costs the episode nothing."""
        task = asyncio.create_task(self._close())
        _closing.add(task)
        task.add_done_callback(_closing.discard)
        try:
            await asyncio.wait_for(asyncio.shield(task), _CLOSE_S)
        except Exception as error:
            self._episode.outcome.counts["close_errors"] += 1
            fact = "raised an error" if task.done() else f"took over {_CLOSE_S:g} s"
            warning = f"an environment's close {fact}. episodes/close_errors counts these."
            self._episode.context.warn_once(warning, error if task.done() else None)

    async def _close(self) -> None:
        try:
            await asyncio.wait([self._building])
            if self._building.exception() is None and _can_close(self._building.result()):
                await self._call("close")
        finally:
            self._lane.close()

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        instance = await asyncio.shield(self._building)
        return await self._timed(method, partial(getattr(instance, method), *args, **kwargs))

    async def _timed(self, method: str, call: Callable[[], Any]) -> Any:
        episode = self._episode
        with episode.waiting(), episode.timing(f"environment.{method}"):
            return await episode.context.user_code.call(call, self._lane)

    def _earn(self, reward: Any) -> None:
        outcome = self._episode.outcome
        outcome.reward = (outcome.reward or 0.0) + (0.0 if reward is None else as_reward(reward))


class TrlEnvironment(Environment):
    """A class of TRL's, whose public methods are tools."""

    methods: ClassVar[dict[str, str | None]] = {"reset": None}

    @classmethod
    def check(cls, factory: Any, kwargs: dict[str, Any], label: str) -> None:
        super().check(factory, kwargs, label)
        if inspect.isclass(factory):
            for name in _tool_names(factory):
                schema_of(getattr(factory, name))

    async def start(self) -> Messages:
        *earlier, last = self._episode.messages
        addition = await self._call("reset", **self._episode.row)
        if not isinstance(addition, str | None):
            raise InputError(f"reset must return text or None, not {addition!r:.200}.")
        return [*earlier, last | {"content": last["content"] + (addition or "")}]

    def tools(self) -> list[Tool]:
        instance = self._building.result()
        in_order = asyncio.Lock()  # the methods share the instance's state
        tools: list[Tool] = []
        for name in _tool_names(type(instance)):
            tool = FunctionTool(getattr(instance, name), lane=self._lane)
            tool.gate = in_order
            tools.append(tool)
        return tools

    async def step(self, text: str) -> Step:
        return Step([], True)

    async def finish(self) -> None:
        if hasattr(self._building.result(), "get_reward"):
            self._earn(await self._call("get_reward"))


class SkyrlEnvironment(Environment):
    """A text environment of skyrl-gym."""

    methods: ClassVar[dict[str, str | None]] = {"init": "prompt", "step": "action"}

    @classmethod
    def check(cls, factory: Any, kwargs: dict[str, Any], label: str) -> None:
        super().check(factory, {"env_config": kwargs, "extras": {}}, label)

    def arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        row = self._episode.row
        extras = {name: value for name, value in row.items() if name not in ("prompt", "env_class")}
        max_turns = self._episode.context.settings.max_turns
        if max_turns:
            extras["max_turns"] = max_turns
        return {"env_config": _Attributes(kwargs), "extras": extras}

    async def start(self) -> Messages:
        messages, _ = await self._call("init", self._episode.messages)
        self._earn(0.0)
        return checked(messages)

    async def step(self, text: str) -> Step:
        result = await self._call("step", text)
        self._earn(result["reward"])
        if result["done"] or not result["observations"]:
            return Step([], True)
        return Step(checked(result["observations"]), False)

    async def finish(self) -> None:
        if hasattr(self._building.result(), "get_metrics"):
            self._episode.outcome.extras.update(numbers_in(await self._call("get_metrics")))


class _Attributes(dict[str, Any]):
    """Settings that can be read as attributes too, as skyrl-gym's can."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"rollout.environment_kwargs has no {name}")
        value = self[name]
        return _Attributes(value) if isinstance(value, dict) else value


def as_reward(value: Any, fix: str = "") -> float:
    with suppress(TypeError, ValueError, RuntimeError):  # no number, or an array of several
        if math.isfinite(value):
            return float(value)
    raise InputError(f"A reward must be a finite number, not {value!r:.200}.{fix}")


def numbers_in(values: dict[str, Any]) -> dict[str, float]:
    numbers = {str(name): as_number(value) for name, value in values.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _as_messages(value: Any) -> Messages:
    if is_picture(value):
        try:
            return [image_message("user", "", [read_image(value)])]
        except Malformed as error:
            raise InputError(f"An environment's observation{error}") from None
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages = [value] if isinstance(value, dict) else value
    if isinstance(messages, list) and messages and all(map(_has_role, messages)):
        return checked(messages)
    raise InputError(
        f"An environment must give text or messages, not {value!r:.200}. Write it out as text."
    )


def _has_role(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _check_method(owner: type, name: str, argument: str | None, label: str) -> None:
    kinds = (
        "Before a class of TRL's write trl:, before one of skyrl-gym's skyrl:, and else nothing."
    )
    if not hasattr(owner, name):
        raise InputError(f"{label} has no method {name}. {kinds}")
    method = inspect.getattr_static(owner, name)
    if argument and inspect.isfunction(method):
        try:
            inspect.signature(method, follow_wrapped=False).bind("self", argument)
        except TypeError:
            raise InputError(f"{label} must have {name}(self, {argument}). {kinds}") from None


def _can_close(owner: Any) -> bool:
    """Whether an instance or a class has a `close` without arguments. TRL's may be a tool."""
    close = getattr(owner, "close", None)
    if not callable(close):
        return False
    parameters = inspect.signature(close).parameters.values()
    needed = [one for one in parameters if one.default is one.empty and one.name != "self"]
    return all(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in needed)


def _tool_names(environment: type) -> list[str]:
    reserved = ["reset", "get_reward", "close" if _can_close(environment) else ""]
    # As in TRL, a static method is no tool.
    names = [name for name, _ in inspect.getmembers_static(environment, inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in reserved]
