"""The names that verl's tool files import, so that those files load without verl."""

import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict

from megarl.config import imports

MARK = "_megarl_function_tool"  # on a decorated function: the name and schema that it was given


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    """The class that verl's tools extend."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Any:
        raise NotImplementedError(f"{self.name} has no method execute")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        """Frees what `create` made."""


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Marks a function as a tool. It is used bare, or with a name and a schema."""

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(function, MARK, (None if callable(name) else name, schema))
        return function

    return mark(name) if callable(name) else mark


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """verl's tracing decorator, which has nothing to report to here."""
    return function


def install() -> None:
    """Provides these names as verl's modules. An installed verl keeps all but its decorator."""
    if "verl.tools.function_tool" in sys.modules:
        return
    if not imports.is_installed("verl"):
        schemas = [ToolResponse, *_Schema.__subclasses__()]
        # A checkout may lack verl's dependencies. Its other modules are still found.
        checkout = imports.usual_spec("verl")
        folders = (checkout.submodule_search_locations if checkout else None) or []
        for package in ("verl", "verl.tools", "verl.utils"):
            _provide(package)
            below = package.split(".")[1:]
            sys.modules[package].__path__ = [str(Path(folder, *below)) for folder in folders]
        _provide("verl.tools.schemas", *schemas)
        _provide("verl.tools.base_tool", BaseTool, ToolResponse, OpenAIFunctionToolSchema)
        _provide("verl.utils.rollout_trace", rollout_trace_op)
    _provide("verl.tools.function_tool", function_tool)


def _provide(name: str, *members: Any) -> None:
    module = ModuleType(name)
    module.__path__ = []
    vars(module).update({member.__name__: member for member in members})
    sys.modules[name] = module
    package, _, last = name.rpartition(".")
    if package in sys.modules:
        setattr(sys.modules[package], last, module)
