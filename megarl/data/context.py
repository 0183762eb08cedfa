"""The fields beside a prompt that change what the model sees: each is used, refused or noted."""

import re
from dataclasses import replace
from typing import Any

from megarl.data.messages import MEDIA_FIELDS, not_text, read_messages, read_text, read_tools
from megarl.data.row import SYSTEM_ROLES, Messages, Row
from megarl.data.values import Malformed, decoded, is_empty, without_nulls

_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_HISTORY = ("history", "chat_history", "conversation_history")
_TEMPLATE_KWARGS = ("template_kwargs", "chat_template_kwargs", "apply_chat_template_kwargs")
_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort")
# These may be meant for the model, but nothing says where in the prompt they would go.
_UNPLACED = (
    *("instruction", "input", "context", "passage", "choices", "options"),
    *("functions", "messages", "conversations", "prefill"),
)
_NAMES = MEDIA_FIELDS.union(
    _SYSTEM, _HISTORY, _TEMPLATE_KWARGS, _TEMPLATE_ARGUMENTS, _UNPLACED, ["tools", "documents"]
)


def context_name(plain_name: str) -> str | None:
    """The name by which a field is known here, if it is one that may change the prompt."""
    unnumbered = re.sub(r"_?\d+$", "", plain_name)  # image_1, image_2
    if unnumbered in MEDIA_FIELDS:
        return unnumbered
    return plain_name if plain_name in _NAMES else None


def add_context(row: Row, record: dict[str, Any], fields: dict[str, str], parquet: bool) -> Row:
    """The row with its record's context. `fields` maps each field to its `context_name`."""
    filled = {field: name for field, name in fields.items() if not is_empty(record[field])}
    # Last, a system prompt meets the messages of a history too.
    for field in sorted(filled, key=lambda field: filled[field] in _SYSTEM):
        name = filled[field]
        value = record[field]
        if name in MEDIA_FIELDS:
            raise not_text(f'"{field}"')
        if name in _SYSTEM:
            row = _with_system(row, value, field)
        elif name in _HISTORY:
            row = _with_history(row, value, field, parquet)
        elif name == "tools":
            row = replace(row, tools=read_tools(value, field, parquet))
        elif name in _TEMPLATE_KWARGS:
            row = _with_kwargs(row, value, field)
        elif name in _TEMPLATE_ARGUMENTS:
            row = _with_kwargs(row, {name: _switch(value)}, field)
        elif _is_in(row.prompt, value):
            continue
        elif name == "documents":
            row = _with_kwargs(row, {name: _documents(value, field)}, field)
        else:
            row = replace(row, unused_fields=(*row.unused_fields, field))
    return row


def _documents(value: Any, field: str) -> list[dict[str, Any]]:
    documents = decoded(value)
    if not isinstance(documents, list) or not all(isinstance(item, dict) for item in documents):
        raise Malformed(
            f': "{field}" must be a list like [{{"title": ..., "text": ...}}], for a chat template '
            "that takes documents. Otherwise put them in the prompt's text, or rename the field."
        )
    return documents


def _with_system(row: Row, value: Any, field: str) -> Row:
    system = read_text(value, field)
    if system is None:
        raise Malformed(f': "{field}" must be text. Rename it if it is no system prompt.')
    others = [row.system] if row.system else []
    if not isinstance(row.prompt, str):
        others += [m["content"] for m in row.prompt if m["role"] in SYSTEM_ROLES]
    if not others:
        return replace(row, system=system)
    if system.strip() not in map(str.strip, others):
        raise Malformed(f' has "{field}" and another system prompt, and they differ. Remove one.')
    return row


def _with_history(row: Row, value: Any, field: str, parquet: bool) -> Row:
    turns = decoded(value)
    history: Messages = []
    for turn in turns if isinstance(turns, list) else [None]:
        if isinstance(turn, dict) and "role" in turn:
            history.append(turn)
        elif isinstance(turn, list | tuple) and len(turn) == 2:
            history.append({"role": "user", "content": turn[0]})
            history.append({"role": "assistant", "content": turn[1]})
        else:
            raise Malformed(
                f': "{field}" must be a list of messages, or of [user, assistant] pairs. '
                "Rename it if it holds no earlier turns."
            )
    history = read_messages(history, field, parquet)
    if isinstance(row.prompt, str):
        return replace(row, prompt=[*history, {"role": "user", "content": row.prompt}])
    if row.prompt[0]["role"] in SYSTEM_ROLES:
        return replace(row, prompt=[row.prompt[0], *history, *row.prompt[1:]])
    return replace(row, prompt=[*history, *row.prompt])


def _with_kwargs(row: Row, value: Any, field: str) -> Row:
    kwargs = without_nulls(decoded(value))
    if not isinstance(kwargs, dict) or not all(isinstance(name, str) for name in kwargs):
        raise Malformed(f': "{field}" must be an object, like {{"enable_thinking": false}}.')
    for name, argument in kwargs.items():
        if row.template_kwargs.get(name, argument) != argument:
            raise Malformed(f" gives {name} twice, and the values differ. Remove one.")
    return replace(row, template_kwargs=row.template_kwargs | kwargs)


def _switch(value: Any) -> Any:
    """True or false for a table's spellings of them, and any other value as it is."""
    spellings = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
    return spellings.get(str(value).strip().lower(), value)


def _is_in(prompt: str | Messages, value: Any) -> bool:
    """Whether the prompt has the value's text already."""
    text = prompt if isinstance(prompt, str) else "\n".join(m["content"] for m in prompt)
    return value == prompt or _has_text(text, decoded(value))


def _has_text(text: str, value: Any) -> bool:
    if isinstance(value, dict):
        value = value.get("text") or list(value.values())
    if isinstance(value, list):
        return all(_has_text(text, part) for part in value)
    return value is None or str(value).strip() in text
