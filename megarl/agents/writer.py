"""From messages to ids: a line's prompt, and what the chat template puts between two turns.

What lies between turns is never cut from a fresh rendering at the old length, because templates
rewrite earlier turns. It is found after a stand-in for the model's turn.
"""

import json
import os
import re
import secrets
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from megarl.agents import formats
from megarl.agents.markers import Encoder, without_breaks
from megarl.config.agents import Agents, ToolFormat
from megarl.config.data import Data
from megarl.data.image import IMAGES, MARK, images_in, unmarked
from megarl.data.image_processor import Placed
from megarl.data.rendering import Chat, Rendered, closed_text
from megarl.data.row import SYSTEM_ROLES, Messages, Tools
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

Message = dict[str, Any]
_STAND_IN = f"turn{secrets.token_hex(16)}"
_THINK_TAGS = re.compile(f"({formats.THINK}|{formats.END_THINK})")
_CALL_ID = "123456789"  # Mistral's template takes nine characters


class Written(NamedTuple):
    """Ids for the model to read."""

    ids: list[int]
    opening: str  # the text at their end that belongs to the assistant's open turn
    images: tuple[Placed, ...] = ()


class Writer:
    """Writes chats for one model. Only a row's own messages can hold the template's markers."""

    def __init__(self, tokenizer: Tokenizer, settings: Agents, data: Data | None = None) -> None:
        self.tokenizer = tokenizer
        self._data = data or Data()
        self._template = tokenizer.template
        self._source = self._template.source if self._template else ""
        self._encoder = Encoder(tokenizer)
        self.tool_format: ToolFormat | None = formats.detect(self._source)
        if settings.tool_format != "auto":
            self.tool_format = settings.tool_format
        self.shows_tools = self._template is not None and "tools" in self._template.names
        self.knows_thinking = formats.END_THINK in self._source or self.tool_format == "harmony"
        called = [_user("?"), _calling("?", [_STAND_IN])]
        self._writes_calls = self._shows_stand_in(called)
        reply = {"role": "tool", "content": _STAND_IN, "tool_call_id": _CALL_ID}
        self._writes_replies = self._shows_stand_in([_user("?"), _calling("?", ["f"]), reply])
        answered = [_user("?"), {"role": "assistant", "content": "?"}]
        system = {"role": "system", "content": _STAND_IN}
        self._appends_system = self._shows_stand_in([*answered, system])
        stops = [tokenizer.decode_prompt([stop]) for stop in tokenizer.stop_ids]
        ends = filter(None, [*stops, self._template.end_of_turn if self._template else ""])
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")

    def check_tools(self) -> None:
        """Refuses tools for a model whose calls can't be read."""
        if self.tool_format is None:
            raise InputError(
                "The model's chat template has no format of tool calls that megarl knows. Set "
                "rollout.tool_format=hermes, and describe the tools and that format in the prompt."
            )

    def prompt(self, row: Chat, messages: Messages, tools: Tools | None) -> Written:
        """The ids that start a line."""
        chat = replace(row, tools=self._shown(row, tools))
        own = row.messages
        if messages != own:
            safe = [message if message in own else self._as_text(message) for message in messages]
            chat = replace(chat, prompt=self._writable(safe), system="")
            if self._is_bare(row) and not images_in(messages):
                chat = replace(chat, prompt=_joined(chat.messages))
        rendered = self.tokenizer.renderer.render(chat)
        return self._written(self._encoder.encode(rendered), rendered)

    def between(
        self, row: Chat, history: Messages, last_id: int, new: Messages, tools: Tools | None
    ) -> Written:
        """What follows `last_id`, with which the model ended `history`, up to its next turn."""
        new = self._writable([self._as_text(message) for message in new])
        if self._template is None or self._is_bare(row):
            if images_in(new):
                raise InputError("An image needs a chat template, and this prompt has none.")
            text = "\n" + _joined(new)
            return Written(self._encoder.encode(Rendered(text, False), self.tokenizer.eos), "")
        if not self._appends_system and any(one["role"] in SYSTEM_ROLES for one in new):
            raise InputError(
                "The model's chat template can't put a system message between two turns. "
                "Give it the role user."
            )
        outline = self._writable([_outline(message) for message in history[:-1]])
        outline.append(self._stand_in(history[-1]))
        chat = Chat(outline, tools=self._shown(row, tools), kwargs=row.kwargs)
        whole = self.tokenizer.renderer.render(replace(chat, prompt=[*outline, *new]))
        as_last_turn = _after_stand_in(closed_text(self._template, chat))
        closing = self._end.search(as_last_turn)
        # The stand-in's calls have closing tags, which the model has written for itself.
        rest_of_turn = as_last_turn[: closing.start()] if closing else as_last_turn.rstrip()
        text = _after_stand_in(whole.text)
        text = text.removeprefix(os.path.commonprefix([rest_of_turn, text]))  # noqa: RUF071
        after = self.tokenizer.eos
        end = self._end.match(text)
        if end and self._has_ended(last_id, end[0], closing is not None):
            text = text[end.end() :]
            after = end[0]
        return self._written(self._encoder.encode(Rendered(text, False), after), whole)

    def _written(self, ids: list[int], rendered: Rendered) -> Written:
        """The ids of all or the end of `rendered`, with the tokens of its images."""
        for image in rendered.images:
            image.check(self._data.max_image_pixels)
        ids, images = self.tokenizer.place_images(ids, rendered.images, self._data)
        return Written(ids, without_breaks(rendered.opening), images)

    def _has_ended(self, last_id: int, end: str, template_closes_turns: bool) -> bool:
        """Whether the model has sampled the marker `end`, or another that the template has for it.

        gpt-oss ends only its last turn with <|return|>. GLM has no end but the next role's marker,
        so there only the right one will do.
        """
        sampled = self.tokenizer.decode_prompt([last_id])
        if sampled == end:
            return True
        is_stop = last_id in self.tokenizer.stop_ids
        return template_closes_turns and is_stop and sampled in self._source

    def _is_bare(self, row: Chat) -> bool:
        """Whether the row's prompt is plain text, which no template has marked or will mark."""
        if self._template is None:
            return True
        if not isinstance(row.prompt, str) or row.wrap:
            return False
        return self._template.user_marker not in row.prompt

    def _shown(self, row: Chat, tools: Tools | None) -> Tools | None:
        if not tools or not self.shows_tools:
            return None
        return tools if tools == row.tools else self._encoder.as_text(tools)

    def _as_text(self, message: Message) -> Message:
        safe = self._encoder.as_text(message)
        if IMAGES in message:
            safe["content"] = MARK.join(self._encoder.as_text(message["content"].split(MARK)))
        if message["role"] == "assistant":  # templates find its thinking by the tags
            parts = _THINK_TAGS.split(message["content"])
            parts[::2] = self._encoder.as_text(parts[::2])
            safe["content"] = "".join(parts)
        return safe

    def _stand_in(self, turn: Message) -> Message:
        if "tool_calls" not in turn or not self._writes_calls:
            return {"role": "assistant", "content": _STAND_IN}
        # gpt-oss repeats the function's name before its reply.
        return _calling(_STAND_IN, _names(turn), {"last": _STAND_IN})

    def _writable(self, messages: Messages) -> Messages:
        """The messages, with the calls and replies that the template lacks written as hermes."""
        written = []
        for is_reply, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_reply and not self._writes_replies:
                written.append(_as_user(list(run)))
            else:
                written.extend(map(self._with_known_fields, run))
        return written

    def _with_known_fields(self, message: Message) -> Message:
        if "tool_calls" in message and not self._writes_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = [json.dumps(function, ensure_ascii=False) for function in functions]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            return {"role": "assistant", "content": "\n".join(filter(None, parts))}
        # gpt-oss has its own name for thinking, and refuses it beside a call's text.
        is_harmony_call = self.tool_format == "harmony" and "tool_calls" in message
        if is_harmony_call and "reasoning_content" in message and not message["content"]:
            return message | {"thinking": message["reasoning_content"]}
        return message

    def _shows_stand_in(self, messages: Messages) -> bool:
        """Whether the template writes the stand-in, and after the user's "?"."""
        if self._template is None:
            return False
        try:
            return _STAND_IN in closed_text(self._template, Chat(messages)).partition("?")[2]
        except InputError:
            return False


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _as_user(replies: Messages) -> Message:
    """Tools' replies as one message of the user's."""
    images = images_in(replies)
    texts = [
        one["content"] if IMAGES in one or not images else unmarked(one["content"])
        for one in replies
    ]
    message = _user("\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts))
    return message | {IMAGES: images} if images else message


def _names(turn: Message) -> list[str]:
    return [call["function"]["name"] for call in turn["tool_calls"]]


def _calling(content: str, names: list[str], arguments: dict[str, str] | None = None) -> Message:
    functions = [{"name": name, "arguments": arguments or {}} for name in names]
    calls = [{"id": _CALL_ID, "type": "function", "function": one} for one in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _outline(message: Message) -> Message:
    """A message without its text, on which no later marker depends."""
    if "tool_calls" in message:
        return _calling("?", _names(message))
    return {name: value for name, value in message.items() if name != IMAGES} | {"content": "?"}


def _joined(messages: Messages) -> str:
    return "\n".join(message["content"] for message in messages)


def _after_stand_in(text: str) -> str:
    _, found, rest = text.rpartition(_STAND_IN)
    if not found:
        raise InputError("the model's chat template leaves the assistant's earlier turns out.")
    return rest
