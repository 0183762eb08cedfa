"""From a row and the settings to the text that the model sees."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.config.data import Data
from megarl.data.image import Image, images_in
from megarl.data.messages import function_of
from megarl.data.row import SYSTEM_ROLES, Messages, Row, Tools
from megarl.data.template import ChatTemplate
from megarl.errors import InputError

_THINK = "<think>"
_ENDS_THINKING = re.compile(r"<think>\s*\Z")


@dataclass(frozen=True)
class Chat:
    """All that decides a prompt's text, but for the model."""

    prompt: str | Messages
    system: str = ""  # goes first, unless the messages have their own
    tools: Tools | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrap: bool = True  # whether a prompt that is a string may get the template

    @classmethod
    def of(cls, row: Row, settings: Data) -> "Chat":
        """A row's chat. What the row says wins over the settings."""
        kwargs: dict[str, Any] = settings.template_kwargs | row.template_kwargs
        tools = kwargs.pop("tools", None)
        system = row.system or settings.system_prompt or ""
        return cls(
            row.prompt, system, row.tools or tools or None, kwargs, settings.template == "auto"
        )

    @property
    def messages(self) -> Messages:
        """The prompt as messages, the system's included."""
        messages = self.prompt
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if self.system and not any(message["role"] in SYSTEM_ROLES for message in messages):
            return [{"role": "system", "content": self.system}, *messages]
        return messages


class Rendered(NamedTuple):
    """A prompt's text, ready to be tokenised."""

    text: str
    add_special: bool  # whether the tokenizer is still to add its own BOS
    opening: str = ""  # the end of the text that belongs to the assistant's open turn
    images: tuple[Image, ...] = ()  # for each of which the text has one image token


class Renderer:
    """Writes chats out for one model, with its template or without one."""

    def __init__(self, template: ChatTemplate | None, bos: str, sees: bool = False) -> None:
        self.template = template
        self._bos = bos
        self._sees = sees

    def render(self, chat: Chat) -> Rendered:
        images = images_in(chat.prompt)
        if not images:
            return self._text(chat)
        if not self._sees:
            raise InputError(
                "it has an image, and this model can't see images. Use one that can, such as "
                "Qwen3-VL or SmolVLM, or remove the image if the text is enough."
            )
        if not self.uses_template(chat):
            raise InputError(
                "it has an image, which only a chat template can place. Write the prompt without "
                "the template's markers, for a model that has a template."
            )
        return self._text(chat)._replace(images=tuple(images))

    def _text(self, chat: Chat) -> Rendered:
        if self.template is None:
            return self._joined(chat)
        marked = self._marked_text(self.template, chat.prompt)
        if marked is None and self.uses_template(chat):
            return _templated(self.template, chat)
        text = marked or str(chat.prompt)
        _refuse_additions(chat, text, marked is not None)
        if marked is None:
            return self._bare(text)
        if self._bos and self.template.preamble.startswith(self._bos):
            text = self._bos + text.removeprefix(self._bos)
        return Rendered(text, False, _open_turn(self.template, text))

    def uses_template(self, chat: Chat) -> bool:
        if self.template is None or self._marked_text(self.template, chat.prompt) is not None:
            return False
        return chat.wrap or not isinstance(chat.prompt, str)

    def _marked_text(self, template: ChatTemplate, prompt: str | Messages) -> str | None:
        """The prompt's text, if the template has been applied to it already."""
        marker = template.user_marker
        if isinstance(prompt, str):
            return prompt if marker and marker in prompt else None
        for message in prompt:
            content = message["content"]
            if message["role"] != "user" or not template.markers or marker not in content:
                continue
            # A mere mention of a marker is the user's own text.
            header = template.assistant_header.strip()
            if not (header in content if header else content.startswith(template.markers)):
                continue
            if len(prompt) > 1:
                raise InputError(
                    f"one of its messages is a whole chat, with {marker} in it, so it would get "
                    "the template twice. Write each turn as a message, without the markers."
                )
            return content
        return None

    def _joined(self, chat: Chat) -> Rendered:
        """For a model without a template, the messages follow each other on new lines."""
        messages = chat.messages
        if chat.tools or any("tool_calls" in message for message in messages):
            raise InputError(
                "it has tools or tool calls, and the model has no chat template to write them. "
                "Use a model that has one, or describe them in the prompt's text."
            )
        if chat.kwargs.get("documents"):
            raise InputError(
                "it has documents, and the model has no chat template to write them. "
                "Put them in the prompt's text."
            )
        rendered = self._bare("\n".join(message["content"] for message in messages))
        if messages[-1]["role"] == "assistant":
            return rendered._replace(opening=messages[-1]["content"])
        return rendered

    def _bare(self, text: str) -> Rendered:
        has_bos = bool(self._bos) and text.startswith(self._bos)
        return Rendered(text, not has_bos, _open_thinking(text))


def _open_thinking(text: str) -> str:
    """In a text without markers, only a <think> at the very end is surely the assistant's."""
    thinking = _ENDS_THINKING.search(text)
    return thinking[0] if thinking else ""


def closed_text(template: ChatTemplate, chat: Chat) -> str:
    """The text of a chat whose last turn is over."""
    messages = [_with_usable_arguments(template, message) for message in chat.messages]
    return template.apply(messages, "closed", chat.tools, chat.kwargs)


def _templated(template: ChatTemplate, chat: Chat) -> Rendered:
    messages = [_with_usable_arguments(template, message) for message in chat.messages]
    if messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # an empty prefill is none
    if messages[-1]["role"] == "assistant":
        return _prefilled(template, chat, messages)
    text = template.apply(messages, "new", chat.tools, chat.kwargs)
    # After a tool's result, some templates go on in the turn that made the call.
    after_tool = messages[-1]["role"] != "user"
    if after_tool and text == template.apply(messages, "closed", chat.tools, chat.kwargs):
        return Rendered(text, False)
    return Rendered(text, False, _after_header(template, text))


def _prefilled(template: ChatTemplate, chat: Chat, messages: Messages) -> Rendered:
    """The chat with its last message, the assistant's, left open for the model to continue."""
    *earlier, last = messages
    if "tool_calls" in last:
        raise InputError("it ends with a tool call. Add the tool's result, or remove the call.")
    prefill = last["content"]
    # Templates move or drop the thinking in a message, so such a prefill is added after them.
    if prefill.lstrip().startswith(_THINK):
        stand_in = {"role": "assistant", "content": "\0"}
        text = template.apply([*earlier, stand_in], "open", chat.tools, chat.kwargs)
        text = text.removesuffix("\0")
        lead = _after_header(template, text)
        opening = lead.partition(_THINK)[0] + prefill
        return Rendered(text.removesuffix(lead) + opening, False, opening)
    if "</think>" in prefill:
        text = template.apply(earlier, "new", chat.tools, chat.kwargs)
        return Rendered(text + prefill, False, _after_header(template, text) + prefill)
    text = template.apply(messages, "open", chat.tools, chat.kwargs)
    start = text.rfind(prefill.strip())
    return Rendered(text, False, _after_header(template, text[:start]) + text[start:])


def _after_header(template: ChatTemplate, text: str) -> str:
    """What follows the last header of an assistant's turn."""
    # Text written by hand may lack the line break after the header.
    header = template.assistant_header.strip()
    if not header or header not in text:
        return _open_thinking(text)
    spacing = template.assistant_header.partition(header)[2]
    return text.rpartition(header)[2].removeprefix(spacing)


def _open_turn(template: ChatTemplate, text: str) -> str:
    """What a marked text has of the assistant's turn, if that is its last turn and is open."""
    turn = _after_header(template, text)
    return "" if template.end_of_turn and template.end_of_turn in turn else turn


def _refuse_additions(chat: Chat, text: str, marked: bool) -> None:
    """A text that is used as it stands has no place for a system prompt or for tools."""
    if chat.system and chat.system.strip() not in text:
        lost = "a system prompt"
    elif chat.tools and not all(function_of(tool).get("name", "\0") in text for tool in chat.tools):
        lost = "tools"
    elif chat.kwargs.get("documents"):
        lost = "documents"
    else:
        return
    reason = "it has the chat template's markers" if marked else "data.template is none"
    raise InputError(
        f"its text is used as it stands, since {reason}, so it can't be given {lost}. "
        "Write the prompt as messages, or put all that the model should see in its text."
    )


def _with_usable_arguments(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text, and most templates need an object."""
    if "tool_calls" not in message or template.takes_arguments_as_text:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = function_of(call)
        arguments = function.get("arguments", {})
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments.strip() or "{}")
            except (ValueError, RecursionError):
                name = function["name"]
                raise InputError(f"its call of {name} has arguments that are not JSON.") from None
        function = function | {"arguments": arguments}
        calls.append(call | {"function": function} if call.get("function") else function)
    return message | {"tool_calls": calls}
