"""Messages as agents and environments give them, in the one form that an episode works with."""

import copy
import json
from typing import Any

from megarl.data.image import images_in
from megarl.data.messages import function_of, read_messages
from megarl.data.row import Messages
from megarl.data.values import Malformed
from megarl.errors import InputError


def checked(messages: Any) -> Messages:
    """A copy in which every content is text, and every call's arguments are an object."""
    if not isinstance(messages, list) or not messages:
        raise InputError('The messages must be a list of {"role", "content"}, and not empty.')
    try:
        read = read_messages(copy.deepcopy(list(map(_with_content, messages))), "messages", False)
    except Malformed as error:
        raise InputError(f"The chat{error}") from None
    for image in images_in(read):
        if not image.content:  # a client of the endpoint has no business with this node's files
            raise InputError(f"The chat names the image {image}. Give it as a base64 data: URL.")
    for message in read:
        if "tool_calls" in message:
            message["tool_calls"] = [_checked_call(call) for call in message["tool_calls"]]
    return read


def gist(message: dict[str, Any]) -> str:
    """What decides whether two messages are the same.

    Clients send the model's turn back with other call ids, trimmed, or without its thinking.
    """
    if message["role"] != "assistant":
        digests = "".join(image.digest for image in images_in([message]))
        return f"{message['role']}:{message['content']}{digests}"
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return json.dumps([message["content"].strip(), functions], sort_keys=True)


def _with_content(message: Any) -> Any:
    """OpenAI writes a turn without text as null."""
    if isinstance(message, dict) and message.get("role") == "assistant":
        return message | {"content": message.get("content") or ""}
    return message


def _checked_call(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    name = function["name"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"The arguments of a call of {name} are not a JSON object.")
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": function}
