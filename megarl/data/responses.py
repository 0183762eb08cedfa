"""Finding, in a row for supervised fine-tuning, the turns that the model should learn."""

from dataclasses import replace
from typing import Any

from megarl.data.messages import read_prompt
from megarl.data.row import Messages, Row
from megarl.data.values import Malformed, is_nan

RESPONSE_FIELDS = (("response",), ("completion", "output"))


def with_response(row: Row, value: Any, field: str, from_parquet: bool) -> Row:
    """The row with the assistant's last turn as its response, and all before it as its prompt.

    `value` is its response field's. With one, the turns in the prompt are only read.
    """
    given = _given_turns(value, field, from_parquet)
    if isinstance(row.prompt, str):
        if len(given) == 1 and given[0]["role"] == "assistant":
            return replace(row, response=_checked(given)[0])
        messages = [{"role": "user", "content": row.prompt}, *given]
    elif not given or row.prompt[-len(given) :] == given:  # some files have both forms
        messages = row.prompt
    else:
        messages = [*map(_untrained, row.prompt), *given]

    for place in reversed(range(len(_checked(messages)))):
        if messages[place]["role"] == "assistant" and not _is_blank(messages[place]) and place:
            return replace(row, prompt=messages[:place], response=messages[place])
    return row


def _given_turns(value: Any, field: str, from_parquet: bool) -> Messages:
    if value is None or is_nan(value) or value == [] or not str(value).strip():
        return []
    if type(value) is int:
        value = str(value)
    turns = read_prompt([value] if isinstance(value, dict) else value, field, from_parquet)
    return [{"role": "assistant", "content": turns}] if isinstance(turns, str) else turns


def _untrained(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def _is_blank(message: dict[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _checked(messages: Messages) -> Messages:
    if any(message.get("weight", 1) not in (0, 1) for message in messages):
        raise Malformed(': a message\'s "weight" must be 0, to leave it untrained, or 1.')
    return messages
