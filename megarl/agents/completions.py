"""OpenAI's chat completions on the wire: reading a request, and writing a reply."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from megarl.agents.conversation import Ask, Reply
from megarl.agents.messages import checked
from megarl.agents.schemas import schemas_of
from megarl.errors import InputError

MODEL = "policy"
_MOST_CHOICES = 128
_MOST_STOPS = 64
_ANY = object()
# Settings that would change what is sampled, each with the value at which it changes nothing.
# Training needs the run's own distribution, so they are never followed.
_OVERRIDDEN = {
    **dict.fromkeys(["temperature", "top_p", "top_k", "seed", "reasoning_effort"], _ANY),
    **dict.fromkeys(["min_p", "min_tokens", "presence_penalty", "frequency_penalty"], 0),
    "logit_bias": {},
    "chat_template_kwargs": {},
    "structured_outputs": {},
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "parallel_tool_calls": True,
    "logprobs": False,
    "ignore_eos": False,
}
_Stops = Annotated[list[str], Field(max_length=_MOST_STOPS)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Request(BaseModel):
    """The fields of a request that megarl reads."""

    model_config = ConfigDict(extra="allow")

    messages: list[Any]
    model: str = MODEL
    tools: list[Any] | None = None
    functions: Any = None
    tool_choice: Any = None
    stop: Annotated[_Stops | None, BeforeValidator(_as_list)] = None
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    n: int | None = Field(None, gt=0, le=_MOST_CHOICES)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: bytes) -> "Request":
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "The request"
            raise InputError(f"{place}: {first['msg']}.") from None

    @property
    def is_overridden(self) -> bool:
        """Whether it has a setting that is not followed."""
        if self.tool_choice not in (None, "auto", "none"):
            return True
        given = self.model_extra or {}
        return any(given.get(name) not in (None, same) for name, same in _OVERRIDDEN.items())

    def ask(self) -> Ask:
        if self.functions:
            raise InputError("`functions` is OpenAI's old form of tools. Use `tools`.")
        tools = None if self.tool_choice == "none" else schemas_of(self.tools)
        stop = tuple(filter(None, self.stop or ()))
        max_tokens = self.max_completion_tokens or self.max_tokens
        return Ask(checked(self.messages), tools, max_tokens, stop)


def completion(request: Request, replies: list[Reply]) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _message(reply), "finish_reason": _finish_reason(reply)}
        for index, reply in enumerate(replies)
    ]
    return _head(request, "chat.completion") | {"choices": choices, "usage": _usage(replies)}


def events(request: Request, replies: list[Reply]) -> Iterator[str]:
    """The server-sent events of a stream. A turn comes whole, since only then can it be parsed."""
    head = _head(request, "chat.completion.chunk")
    chunks: list[dict[str, Any]] = []
    for index, reply in enumerate(replies):
        delta = _message(reply)
        for place, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = place
        chunks.append({"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
        end = {"index": index, "delta": {}, "finish_reason": _finish_reason(reply)}
        chunks.append({"choices": [end]})
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(replies)})
    for chunk in chunks:
        yield f"data: {json.dumps(head | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _head(request: Request, kind: str) -> dict[str, Any]:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": request.model}


def _message(reply: Reply) -> dict[str, Any]:
    message = dict(reply.message)
    if reply.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else reply.finish


def _usage(replies: list[Reply]) -> dict[str, int]:
    read = replies[0].read_tokens
    sampled = sum(reply.sampled_tokens for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
