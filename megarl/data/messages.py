"""Messages and tools, from the forms in which files hold them to the one that templates take."""

import re
from typing import Any

from megarl.data.image import IMAGES, MARK, Image, has_source, holding, is_image_part, read_image
from megarl.data.row import Messages, Tools
from megarl.data.values import Malformed, decoded, is_empty, without_nulls

MEDIA_FIELDS = frozenset(
    kind + ending
    for kind in ("image", "img", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_data")
) | {"decoded_image", "pixel_values", "multi_modal_data"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NULLABLE_IN_A_SCHEMA = ("default", "const")


def read_prompt(prompt: Any, field: str, from_parquet: bool) -> str | Messages:
    """A prompt's text, or its messages, which a table holds as text too."""
    if isinstance(prompt, str) and prompt.strip():
        if not _CHAT_AS_TEXT.match(prompt):
            return prompt
        prompt = decoded(prompt)
    if isinstance(prompt, list):
        messages = read_messages(prompt, field, from_parquet)
        for message in messages:
            if message["content"].strip():
                return messages
    hint = ' From pandas, save with orient="records".' if isinstance(prompt, dict) else ""
    raise _not_a_prompt(field, hint)


def read_messages(messages: list[Any], field: str, from_parquet: bool) -> Messages:
    """Messages whose content is text, with any images beside it, and no null fields."""
    return [_message(message, field, from_parquet) for message in messages]


def read_text(content: Any, field: str) -> str | None:
    """The text of a string or of a list of text parts. None for any other value."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        if isinstance(part, dict):
            part = _part_text(part, field)
        if not isinstance(part, str):
            return None
        texts.append(part)
    return "".join(texts)


def read_tools(value: Any, field: str, from_parquet: bool) -> Tools:
    """The JSON schemas of a row's tools."""
    # Datasets exported from parquet to JSON keep its nulls, so they go from every format.
    keep = () if from_parquet else _NULLABLE_IN_A_SCHEMA
    tools = decoded(without_nulls(value, keep))
    if not isinstance(tools, list):
        tools = [tools]
    tools = [without_nulls(decoded(tool), _NULLABLE_IN_A_SCHEMA) for tool in tools]
    for tool in tools:
        if not isinstance(tool, dict):
            raise Malformed(
                f': "{field}" must be a list of JSON schemas, like '
                '{"type": "function", "function": {"name": ...}}. Rename it if it is no such list.'
            )
        function = function_of(tool)
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
    return tools


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The name and the rest of a tool or a call, which may be wrapped in {"function": ...}."""
    inner = entry.get("function")
    return inner if isinstance(inner, dict) else entry


def _not_a_prompt(field: str, hint: str = "") -> Malformed:
    return Malformed(f': "{field}" must be text, or a list of {{"role", "content"}}.{hint}')


def not_text(what: str) -> Malformed:
    return Malformed(
        f" has {what}, and the model can't see that. It gets text, and images from the field "
        "data.images_key or from a message's parts. Move images there, and remove video and audio."
    )


def _message(given: Any, field: str, from_parquet: bool) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _not_a_prompt(field)
    if len(given) == 2 and isinstance(given.get("content"), str) and given.get("role") in _ROLES:
        return given  # nearly every message of a large file
    message = {name: value for name, value in given.items() if value is not None}
    message = _with_marked_images(message)
    for name in sorted(MEDIA_FIELDS.intersection(message) - {IMAGES}):
        if not is_empty(message.pop(name)):
            raise not_text(f'"{name}" in a message')
    if is_empty(message.get("tool_calls")):
        message.pop("tool_calls", None)  # some templates ask only whether the field is there
    else:
        message["tool_calls"] = _tool_calls(message["tool_calls"], from_parquet)
        message.setdefault("content", "")
    message["content"] = read_text(message.get("content"), field)
    if message["content"] is None:
        raise _not_a_prompt(field)
    role = message.get("role")
    if role not in _ROLES:  # a template may drop it silently
        raise Malformed(f": the role {role!r} must be one of {', '.join(_ROLES)}.")
    return message


def _with_marked_images(message: dict[str, Any]) -> dict[str, Any]:
    """The message with a mark in the place of each image part, and its images in one list."""
    listed = message.pop(IMAGES, None)
    images: list[Image] = []
    if not is_empty(listed):
        images += map(read_image, listed if isinstance(listed, list) else [listed])
    content = message.get("content")
    parts = list(content) if isinstance(content, list) else [content]
    for place, part in enumerate(parts):
        if is_image_part(part):
            parts[place] = MARK
            if has_source(part):  # otherwise the row has it in a column
                images.append(read_image(part))
    if isinstance(content, list):
        message["content"] = parts
    if not images:
        return message
    text = read_text(parts, "content") or ""
    if MARK not in text:
        text = MARK * len(images) + text
    if text.count(MARK) != len(images):
        raise Malformed(
            f" has a message with {len(images)} image(s) and {text.count(MARK)} places for one. "
            f"Give each image part its image, and remove any other {MARK} from the text."
        )
    return holding(message | {"content": text}, images)


def _part_text(part: dict[str, Any], field: str) -> Any:
    for name in sorted(MEDIA_FIELDS.intersection(part)):
        if not is_empty(part[name]):
            raise not_text(f'a part with "{name}" in "{field}"')
    kind = part.get("type") or "text"
    if kind not in _TEXT_PARTS:
        raise not_text(f'a part of type {kind!r} in "{field}"')
    return part.get("text")


def _tool_calls(value: Any, from_parquet: bool) -> list[dict[str, Any]]:
    calls = decoded(without_nulls(value) if from_parquet else value)
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise Malformed(
            ': "tool_calls" must be a list like [{"function": {"name": ..., "arguments": ...}}].'
        )
    return calls


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(function_of(call).get("name"), str)
