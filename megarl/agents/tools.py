"""Tools, and answering a turn's calls. Whatever goes wrong becomes a reply that the model sees."""

import asyncio
import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megarl.agents.conversation import Reply
from megarl.agents.episode import Episode
from megarl.agents.formats import Call
from megarl.agents.outcome import Event
from megarl.agents.schemas import bound_arguments, name_of, schema_of
from megarl.agents.threads import Lane
from megarl.config import user_code
from megarl.data.image import (
    Image,
    has_source,
    image_message,
    is_image_part,
    is_picture,
    read_image,
)
from megarl.data.row import Messages
from megarl.errors import InputError


class ToolFault(Exception):
    """A call that failed, with how it is counted and what the model is told."""

    def __init__(self, event: Event, reply: str) -> None:
        super().__init__(reply)
        self.event = event


class Shown(NamedTuple):
    """A reply with images, which the model sees before its text."""

    text: str
    images: list[Image]


class Tool:
    """Something that the model can call."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self.name = name_of(schema)
        # What a call waits for before its time starts, if calls can't all run at once.
        self.gate: AbstractAsyncContextManager[Any] = nullcontext()

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str | Shown:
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

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str | Shown:
        try:
            arguments = bound_arguments(self._function, arguments)
        except TypeError as error:
            raise ToolFault("bad_arguments", f"Error: bad arguments: {error}") from None
        call = partial(self._function, **arguments)
        return self.reply(await episode.context.user_code.call(call, self._lane), episode)

    def reply(self, result: Any, episode: Episode) -> str | Shown:
        blocks = result if isinstance(result, list | tuple) else [result]
        if any(map(_is_image_block, blocks)):
            images = [block for block in blocks if _is_image_block(block)]
            others = [block for block in blocks if not _is_image_block(block)]
            text = "".join(
                block["text"] if _is_text_block(block) else str(block) for block in others
            )
            return shown(text, images, episode)
        if result and isinstance(result, list) and all(map(_is_text_block, result)):
            return "".join(block["text"] for block in result)
        return str(result)


def shown(text: str, given: Iterable[Any], episode: Episode) -> Shown:
    """A reply with images. One that the model can't be shown is the tool's error."""
    context = episode.context
    tokenizer = context.writer.tokenizer
    try:
        token = tokenizer.image_processor(context.data).token
        images = [read_image(each).loaded(Path()) for each in given]
        for image in images:
            image.check(context.data.max_image_pixels)
            tokenizer.place_images([token], [image], context.data)
    except InputError as error:
        reply = f"Error: the tool gave an image that can't be shown: {str(error).strip()}"
        raise ToolFault("tool_errors", reply) from None
    return Shown(text, images)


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
        results = await asyncio.gather(*(_answer(episode, tools, call) for call in turn.calls))
    replies = []
    for entry, (text, images) in zip(turn.message["tool_calls"], results, strict=True):
        names = {"role": "tool", "name": entry["function"]["name"], "tool_call_id": entry["id"]}
        replies.append(names | image_message("tool", text, images))
    return replies


async def _answer(episode: Episode, tools: dict[str, Tool], call: Call) -> Shown:
    counts = episode.outcome.counts
    counts["tool_calls"] += 1
    try:
        result = await _run(episode, tools, call)
    except ToolFault as fault:
        counts[fault.event] += 1
        result = str(fault)
    text, images = result if isinstance(result, Shown) else Shown(result, [])
    limit = episode.context.settings.max_tool_reply_chars
    if len(text) <= limit:
        return Shown(text, images)
    counts["cut_replies"] += 1
    tail = limit // 2
    left_out = f"\n[{len(text) - limit} characters left out]\n"
    return Shown(text[: limit - tail] + left_out + text[len(text) - tail :], images)


async def _run(episode: Episode, tools: dict[str, Tool], call: Call) -> str | Shown:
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
                fact = f"the tool {tool.name} raised an error, which the model is told."
                episode.context.warn_once(f"{fact} episodes/tool_errors counts them.", error)
                reply = user_code.readable(f"Error: {type(error).__name__}: {error}")
                raise ToolFault("tool_errors", reply) from None


def _is_image_block(block: Any) -> bool:
    return is_picture(block) or (is_image_part(block) and has_source(block))


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and "text" in block
