"""verl's tools: a YAML file of classes, or a Python file of decorated functions."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from megarl.agents import verl_names
from megarl.agents.episode import Episode
from megarl.agents.schemas import schema_of
from megarl.agents.tools import FunctionTool, Shown, Tool, ToolFault, shown
from megarl.config import imports
from megarl.config.functions import load_name
from megarl.data.values import without_nulls
from megarl.errors import InputError

_KEY = "rollout.tools"


class ClassTool(Tool):
    """One object for all episodes. As in verl, `create` and `release` surround every call."""

    def __init__(self, tool: Any) -> None:
        super().__init__(_as_dict(tool.tool_schema))
        self._tool = tool

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str | Shown:
        by_tool = episode.prompt.row.extra_info.get("tools_kwargs") or {}
        create_kwargs = without_nulls(by_tool.get(self.name) or {}).get("create_kwargs", {})
        outcome = episode.outcome
        agent_data = SimpleNamespace(
            request_id=episode.id,
            messages=list(outcome.messages),
            extra_fields=outcome.extra_info,
            tools_kwargs=by_tool,
        )
        call = partial(self._execute, arguments, create_kwargs, agent_data)
        return _reply(await episode.context.user_code.call(call), episode)

    async def _execute(self, arguments: Any, create_kwargs: Any, agent_data: Any) -> Any:
        instance, _ = await self._tool.create(create_kwargs=create_kwargs)
        try:
            return await self._tool.execute(instance, arguments, agent_data=agent_data)
        finally:
            await self._tool.release(instance)


class DecoratedTool(FunctionTool):
    """A function with verl's `function_tool`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name, given = getattr(function, verl_names.MARK)
        schema = _as_dict(given) if given else schema_of(function)
        if name:
            schema = schema | {"function": schema["function"] | {"name": name}}
        super().__init__(function, schema)

    def reply(self, result: Any, episode: Episode) -> str | Shown:
        return _reply(result, episode)


def is_tool_file(reference: str) -> bool:
    return reference.endswith((".yaml", ".yml"))


def class_references(file: str) -> list[str]:
    """The classes that a tool file names, as settings name code."""
    return [_reference(entry, file) for entry in _entries(file)]


def load_tool_file(file: str) -> list[Tool]:
    verl_names.install()
    schema_class = importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema
    tools: list[Tool] = []
    for entry in _entries(file):
        config = entry.get("config") or {}
        if config.get("type", "native") != "native":
            raise InputError(f"{_KEY}: {file} has a tool of type {config['type']}. Use native.")
        tool_class = load_name(_reference(entry, file), f"{_KEY}: {file}")
        try:
            given = entry.get("tool_schema")
            schema = schema_class.model_validate(given) if given else None
            tools.append(ClassTool(tool_class(config=config, tool_schema=schema)))
        except Exception as error:
            name = entry["class_name"]
            raise InputError(f"{_KEY}: {file}: {name} can't be built: {error}") from None
    return tools


def _entries(file: str) -> list[dict[str, Any]]:
    try:
        content = yaml.safe_load(imports.read_source(Path(file).expanduser()))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{_KEY}: {file} can't be read: {error}") from None
    entries = content.get("tools") if isinstance(content, dict) else None
    if not entries or not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise InputError(
            f"{_KEY}: {file} must have a list `tools`, whose entries each have a `class_name` "
            "like package.module.Class, and perhaps a map `config`."
        )
    return entries


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("config") or {}, dict):
        return False
    return isinstance(entry.get("class_name"), str) and "." in entry["class_name"]


def _reference(entry: dict[str, Any], file: str) -> str:
    """A module beside the tool file is found from any working directory."""
    module, _, name = entry["class_name"].rpartition(".")
    beside = Path(file).expanduser().resolve().parent / f"{module.replace('.', '/')}.py"
    return f"{beside if imports.is_file(beside) else module}:{name}"


def _as_dict(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    return schema.model_dump(exclude_unset=True, exclude_none=True)


def _reply(result: Any, episode: Episode) -> str | Shown:
    """The text of a result. Its reward goes to the reward function, and not into the score."""
    if isinstance(result, tuple):
        result, *rest = result
        if rest and rest[0] is not None:
            episode.outcome.extra_info["tool_rewards"].append(float(rest[0]))
    if isinstance(result, dict):
        return json.dumps(result, ensure_ascii=False)
    if getattr(result, "video", None):
        raise ToolFault("tool_errors", "Error: the tool gave a video, which can't be shown.")
    given = getattr(result, "text", result)
    text = "" if given is None else str(given)
    return shown(text, result.image, episode) if getattr(result, "image", None) else text
