"""The assistant's turns of a chat, as the text that the model would have had to generate.

Each turn follows the very prompt that generation would give it. No template is asked where a
turn lies in the whole chat, since many rewrite a turn once another follows it.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from megarl.data.messages import function_of
from megarl.data.rendering import Chat, Rendered, closed_text
from megarl.data.row import Messages
from megarl.data.template import ChatTemplate
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

Message = dict[str, Any]
_THINK = "<think>"
_END_THINK = "</think>"
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_STAND_IN = "\0"


class Turn(NamedTuple):
    """A prompt, and the text that should follow it."""

    prompt: Rendered
    text: str  # with its ending
    ending: str  # the marker at which generation should stop


def trained_turns(chat: Chat, response: Message, tokenizer: Tokenizer) -> list[Turn]:
    """The assistant's turns in the chat, and then `response`, less those of weight 0."""
    pairs = []
    if not isinstance(chat.prompt, str):
        for place, message in enumerate(chat.prompt):
            if message["role"] == "assistant":
                pairs.append((replace(chat, prompt=chat.prompt[:place]), message))
    pairs.append((chat, response))
    return [
        _turn(before, message, tokenizer)
        for before, message in pairs
        if message.get("weight", 1) and _has_question(before.messages)
    ]


def _has_question(messages: Messages) -> bool:
    """Many templates can't write a prompt for a greeting that comes before the user's words."""
    return any(message["role"] == "user" for message in messages)


def _turn(before: Chat, message: Message, tokenizer: Tokenizer) -> Turn:
    if before.messages[-1]["role"] == "assistant":
        raise InputError("it has two messages of the assistant in a row. Join them.")
    template = tokenizer.template
    prompt = tokenizer.renderer.render(before)
    if template and tokenizer.renderer.uses_template(before):
        write: Callable[[Message], str] = partial(_written, template, before, prompt)
    else:
        write = itemgetter("content")
        if not (template and template.user_marker and template.user_marker in prompt.text):
            template = None  # the prompt is bare text, so the response ends like a document
    text = write(message)
    _refuse_losses(message, text, write)
    text = _after_opening(prompt.opening, text)
    return Turn(prompt, *_ended(text, "tool_calls" in message, template, tokenizer))


def _written(template: ChatTemplate, before: Chat, prompt: Rendered, message: Message) -> str:
    """What the template writes after the assistant's header, with the thinking left in."""
    text = _as_last_message(template, before, prompt, message)
    content = message["content"]
    thought = _thought(message)
    if thought and _END_THINK not in text and _is_thinking(prompt.opening):
        content = f"{_THINK}\n{thought}\n{_END_THINK}\n\n{content}"
    if _END_THINK in content and _END_THINK not in text:  # some drop even the last turn's
        frame = _as_last_message(template, before, prompt, message | {"content": _STAND_IN})
        return frame.replace(_STAND_IN, content, 1)
    return text


def _as_last_message(
    template: ChatTemplate, before: Chat, prompt: Rendered, message: Message
) -> str:
    def closed(last: Message) -> str:
        return closed_text(template, replace(before, prompt=[*before.messages, last]))

    whole = closed(message)
    history = prompt.text.removesuffix(prompt.opening)
    if whole.startswith(history):
        return whole.removeprefix(history)
    # The template rewrites the history once this turn is there. Two turns part after the header.
    other = closed({"role": "assistant", "content": _STAND_IN})
    header = template.assistant_header
    shared = os.path.commonprefix([whole, other])  # noqa: RUF071
    start = shared.rfind(header)
    if not header or start < 0:
        raise InputError(
            "the model's chat template doesn't show where the assistant's turn begins. "
            'Write the row as a "prompt" with the template\'s markers, and a "response".'
        )
    return whole[start + len(header) :]


def _thought(message: Message) -> str:
    texts = (message.get(field) for field in _THINKING_FIELDS)
    return next((text.strip() for text in texts if isinstance(text, str) and text.strip()), "")


def _is_thinking(opening: str) -> bool:
    return _THINK in opening and _END_THINK not in opening


def _refuse_losses(message: Message, text: str, write: Callable[[Message], str]) -> None:
    """A field is lost if the turn's text is the same without it."""
    thoughtless = {name: value for name, value in message.items() if name not in _THINKING_FIELDS}
    if _thought(message) and write(thoughtless) == text:
        raise InputError(
            "the model's chat template leaves out the thinking that a message has in a field of "
            'its own. Put it in "content", between <think> and </think>, or remove it.'
        )
    calls = message.get("tool_calls", [])
    if calls:
        fewer = {name: value for name, value in message.items() if name != "tool_calls"}
        if calls[:-1]:
            fewer["tool_calls"] = calls[:-1]
        if write(fewer) == text:
            name = function_of(calls[-1])["name"]
            raise InputError(
                f"the model's chat template leaves out its call of {name}. Use a model whose "
                'template writes such calls, or write them out in "content".'
            )


def _after_opening(opening: str, text: str) -> str:
    """What is left of a turn's text, once the prompt has written `opening`."""
    if text.startswith(opening):
        return text.removeprefix(opening)
    if _is_thinking(opening):
        if _END_THINK in text:
            return text.lstrip().removeprefix(_THINK).lstrip()
        return f"\n{_END_THINK}\n\n{text}"  # an answer without thinking must still close it
    if _END_THINK in opening and _END_THINK in text:
        raise InputError(
            "the assistant thinks in it, and the prompt turns thinking off. "
            "Remove the thinking, or the template argument that turns it off."
        )
    return text


def _ended(
    text: str, calls_tools: bool, template: ChatTemplate | None, tokenizer: Tokenizer
) -> tuple[str, str]:
    """The text up to and with the marker that ends it, and that marker."""
    usual = template.end_of_turn if template else ""
    if usual:
        body, found, rest = text.rpartition(usual)
        if found and rest.strip() in ("", tokenizer.eos):
            return body + usual, usual
    for marker in tokenizer.special_tokens:
        if text.rstrip().endswith(marker):
            return text.rstrip(), marker
    # Some templates end a turn only by the marker that opens the next.
    following = template.end_of_call if template and calls_tools else usual
    ending = following if following in tokenizer.special_tokens else tokenizer.eos
    return text + ending, ending
