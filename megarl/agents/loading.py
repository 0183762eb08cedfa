"""From the settings to the agent that runs every episode."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from megarl.agents import python_tool, verl_names, verl_tools
from megarl.agents.environments import Environment, SkyrlEnvironment, TrlEnvironment
from megarl.agents.episode import Context
from megarl.agents.loops import BuiltinAgent, EnvironmentClass, OwnAgent
from megarl.agents.tools import FunctionTool, Tool, by_name
from megarl.config import imports
from megarl.config.agents import Agents
from megarl.config.functions import BUILTIN, anchor, is_users, load_name, source_files
from megarl.config.sandbox import Sandbox
from megarl.errors import InputError

LoadedAgent = BuiltinAgent | OwnAgent
_KINDS: dict[str, type[Environment]] = {"trl:": TrlEnvironment, "skyrl:": SkyrlEnvironment}


def load_agent(context: Context, sandbox: Sandbox) -> LoadedAgent:
    """Imports and checks the users' code. The agent's `notes` are for the user."""
    settings = context.settings
    if settings.agent:
        if settings.endpoint_host != Agents().endpoint_host:
            from megarl.agents.endpoint import listen

            listen(settings.endpoint_host).close()
        return OwnAgent(_own_agent(settings.agent))
    notes: list[str] = []
    tools: list[Tool] = []
    for reference in settings.tools:
        if reference == python_tool.NAME:
            from megarl.rewards.code import probe

            notes += probe(sandbox)
            tools.append(python_tool.PythonTool(sandbox, settings.tool_timeout_s))
        else:
            tools += _tools(reference)
    if tools or any(name.startswith("trl:") for name in _environment_references(settings)):
        context.writer.check_tools()
        if not context.writer.shows_tools:
            notes.append("The chat template shows no tools, so the prompt must describe them.")
    return BuiltinAgent(by_name(tools), _environments(settings), notes)


def references(settings: Agents) -> list[str]:
    """The users' code that the settings name, each as `source_files` takes it."""
    found = [_split_kind(name)[1] for name in _environment_references(settings)]
    for name in settings.tools:
        found += verl_tools.class_references(name) if verl_tools.is_tool_file(name) else [name]
    return [name for name in [*found, settings.agent or ""] if is_users(name)]


def anchored(settings: Agents) -> dict[str, Any]:
    """The settings that name files, with absolute paths."""

    def anchor_tool(reference: str) -> str:
        if reference.endswith(".py") or verl_tools.is_tool_file(reference):
            return str(Path(reference).expanduser().resolve())
        return anchor(reference)

    def anchor_environment(reference: str) -> str:
        prefix, name = _split_kind(reference)
        return prefix + (name if name.endswith(".py") else anchor(name))

    environment = settings.environment
    if isinstance(environment, dict):
        environment = {name: anchor_environment(one) for name, one in environment.items()}
    elif environment:
        environment = anchor_environment(environment)
    agent = settings.agent
    return {
        "tools": [anchor_tool(reference) for reference in settings.tools],
        "environment": environment,
        "agent": anchor(agent) if agent and not agent.endswith(".py") else agent,
    }


def _load(reference: str, key: str) -> Any:
    if ":" not in reference:
        raise InputError(f"{key}: {reference} names nothing. Write file.py:name.")
    return load_name(reference, key)


def _own_agent(reference: str) -> Callable[..., Any]:
    function = _load(reference, "rollout.agent")
    try:
        inspect.signature(function).bind("episode")
    except (TypeError, ValueError):
        raise InputError(
            f"rollout.agent: {reference} must be a function of one argument, the episode."
        ) from None
    return function


def _tools(reference: str) -> list[Tool]:
    key = "rollout.tools"
    if reference.startswith(BUILTIN):
        raise InputError(f"{key}: the only built-in tool is {python_tool.NAME}.")
    if verl_tools.is_tool_file(reference):
        return verl_tools.load_tool_file(reference)
    if _imports_verl(reference):
        verl_names.install()
    if reference.endswith(".py"):
        members = load_name(f"{reference}:__dict__", key).values()
        functions = [one for one in members if inspect.isfunction(one) and _is_decorated(one)]
        if not functions:
            raise InputError(
                f"{key}: {reference} has no function with verl's function_tool. "
                f"Name each tool as {reference}:name."
            )
    else:
        functions = [_load(reference, key)]
    return [
        verl_tools.DecoratedTool(function) if _is_decorated(function) else FunctionTool(function)
        for function in functions
    ]


def _is_decorated(function: Any) -> bool:
    return hasattr(function, verl_names.MARK)


def _imports_verl(reference: str) -> bool:
    files = [file for file in source_files(reference) if file.suffix == ".py"]
    return any(one.top == "verl" for file in files for one in imports.imports_of(file))


def _environment_references(settings: Agents) -> list[str]:
    if isinstance(settings.environment, dict):
        return list(settings.environment.values())
    return [settings.environment] if settings.environment else []


def _split_kind(reference: str) -> tuple[str, str]:
    """The prefix that names an environment's kind, and the rest."""
    prefix = next((prefix for prefix in _KINDS if reference.startswith(prefix)), "")
    return prefix, reference.removeprefix(prefix)


def _environments(settings: Agents) -> EnvironmentClass | dict[str, EnvironmentClass] | None:
    named = settings.environment
    kwargs: dict[str, Any] = settings.environment_kwargs
    if not named:
        return None
    if isinstance(named, str):
        return _environment(named, kwargs)
    # A map under an environment's name is that environment's alone.
    own = {key: value for key, value in kwargs.items() if key in named and isinstance(value, dict)}
    shared = {key: value for key, value in kwargs.items() if key not in own}
    return {name: _environment(one, shared | own.get(name, {})) for name, one in named.items()}


def _environment(reference: str, kwargs: dict[str, Any]) -> EnvironmentClass:
    key = "rollout.environment"
    prefix, name = _split_kind(reference)
    kind = _KINDS.get(prefix, Environment)
    is_registered = kind is SkyrlEnvironment and not is_users(name)
    factory = _registered(name) if is_registered else _load(name, key)
    kind.check(factory, kwargs, f"{key}: {reference}")
    return EnvironmentClass(kind, factory, kwargs)


def _registered(name: str) -> Callable[..., Any]:
    """What builds the environment that skyrl-gym has registered under a name."""
    try:
        gym = importlib.import_module("skyrl_gym")
    except ImportError as error:
        raise InputError(
            f"rollout.environment: skyrl:{name} needs skyrl-gym ({error}). Install it."
        ) from None
    if name not in gym.registry:
        raise InputError(
            f"rollout.environment: skyrl-gym has no {name}, only {', '.join(gym.registry)}. "
            "Name your own class as skyrl:file.py:Class."
        )
    return partial(gym.make, name)
