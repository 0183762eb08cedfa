"""Tools, and answering a turn's calls. Whatever goes wrong becomes a reply that the model sees."""

import asyncio
import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from megarl.agents.conversation import Reply
from megarl.agents.episode import Episode
from megarl.agents.formats import Call
from megarl.agents.outcome import Event
from megarl.agents.schemas import bound_arguments, name_of, schema_of
from megarl.agents.threads import Lane
from megarl.config import user_code
from megarl.data.row import Messages
from megarl.errors import InputError


class ToolFault(Exception):
    """A call that failed, with how it is counted and what the model is told."""

    def __init__(self, event: Event, reply: str) -> None:
        super().__init__(reply)
        self.event = event


class Tool:
    """Something that the model can call."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self.name = name_of(schema)
        # What a call waits for before its time starts, if calls can't all run at once.
        self.gate: AbstractAsyncContextManager[Any] = nullcontext()

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str:
        raise NotImplementedError


class FunctionTool(Tool):
    """A plain or async function. Its reply is its result as text, as in TRL."""

    def __init__(
        self,
        function: Callable[..., Any],
        schema: dict[str, Any] | None = None,
        lane: Lane | None = None,
    ) -> None:
        super().__init__(schema or schema_of(function))
        self._function = function
        self._lane = lane

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str:
        try:
            arguments = bound_arguments(self._function, arguments)
        except TypeError as error:
            raise ToolFault("bad_arguments", f"Error: bad arguments: {error}") from None
        call = partial(self._function, **arguments)
        return self.reply(await episode.context.user_code.call(call, self._lane), episode)

    def reply(self, result: Any, episode: Episode) -> str:
        if result and isinstance(result, list) and all(map(_is_text_block, result)):
            return "".join(block["text"] for block in result)
        return str(result)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in named:
            raise InputError(f"Two tools are named {tool.name}. Rename or remove one.")
        named[tool.name] = tool
    return named


async def answer_calls(episode: Episode, tools: dict[str, Tool], turn: Reply) -> Messages:
    """The replies to a turn's calls, which run side by side, in the order of the calls."""
    with episode.waiting():
        texts = await asyncio.gather(*(_answer(episode, tools, call) for call in turn.calls))
    replies = []
    for entry, text in zip(turn.message["tool_calls"], texts, strict=True):
        name = entry["function"]["name"]
        replies.append({"role": "tool", "name": name, "tool_call_id": entry["id"], "content": text})
    return replies


async def _answer(episode: Episode, tools: dict[str, Tool], call: Call) -> str:
    counts = episode.outcome.counts
    counts["tool_calls"] += 1
    try:
        text = await _run(episode, tools, call)
    except ToolFault as fault:
        counts[fault.event] += 1
        text = str(fault)
    limit = episode.context.settings.max_tool_reply_chars
    if len(text) <= limit:
        return text
    counts["cut_replies"] += 1
    tail = limit // 2
    left_out = f"\n[{len(text) - limit} characters left out]\n"
    return text[: limit - tail] + left_out + text[len(text) - tail :]


async def _run(episode: Episode, tools: dict[str, Tool], call: Call) -> str:
    if not call.name:
        raise ToolFault("bad_arguments", "Error: the call can't be read. Check its syntax.")
    if call.name not in tools:
        known = ", ".join(tools)
        raise ToolFault("unknown_tools", f"Error: there is no tool {call.name}. Use: {known}.")
    if call.arguments is None:
        raise ToolFault("bad_arguments", "Error: the arguments must be a JSON object.")
    tool = tools[call.name]
    seconds = episode.context.settings.tool_timeout_s
    with episode.timing(tool.name):
        async with tool.gate:
            timeout = asyncio.timeout(seconds)
            try:
                async with timeout:
                    return await tool.run(copy.deepcopy(call.arguments), episode)
            except ToolFault:
                raise
            except Exception as error:
                if timeout.expired():
                    reply = f"Error: {tool.name} gave no result within {seconds:g} seconds."
                    raise ToolFault("tool_timeouts", reply) from None
                reply = user_code.readable(f"Error: {type(error).__name__}: {error}")
                raise ToolFault("tool_errors", reply) from None


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and "text" in block
