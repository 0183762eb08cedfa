"""A model's chat template, and what sample chats show of how it marks turns."""

import json
import os
import re
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from megarl.data.image import IMAGES, as_parts
from megarl.data.row import Messages, Tools
from megarl.errors import InputError

# A chat ends in a new turn of the assistant, or in its last message, left open or closed.
Ending = Literal["new", "open", "closed"]
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # <|im_start|>, [INST] and the like
_LAST_THINK_TAGS = re.compile(r"(</?think>\s*)+\Z")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own
_DATE = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")
_SET_BY_MEGARL = ("messages", "add_generation_prompt", "continue_final_message")
_USER = {"role": "user", "content": "\0"}
_ASSISTANT = {"role": "assistant", "content": "\1"}
_DEVELOPER = {"role": "developer", "content": "\2"}


class ChatTemplate:
    """The template of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._now = datetime.now()  # a prompt's text must not change at midnight
        # Some templates for images take a message's text only as a part.
        self._needs_parts = False
        self._shows_developer = True
        self._needs_parts = "\0" not in self._probe([_USER], "new") and "image" in self.source
        # `developer` is OpenAI's newer name for `system`. Many templates drop such a message.
        self._shows_developer = "\2" in self._probe([_DEVELOPER, _USER], "new")
        self.preamble = self.apply([_USER]).partition("\0")[0]  # all before the user's text
        self.markers = tuple(_MARKER.findall(self.preamble))  # none, if it uses plain words
        self.user_marker = self.markers[-1] if self.markers else self.preamble.strip()

    def apply(
        self,
        messages: Messages,
        ending: Ending = "new",
        tools: Tools | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        """A chat's text. Of `kwargs`, the template gets those that it reads."""
        from jinja2 import TemplateError

        kwargs = kwargs or {}
        for name in _SET_BY_MEGARL:
            if name in kwargs:
                raise InputError(
                    f"the template argument {name} follows from the prompt. Remove it."
                )
        read = {name: value for name, value in kwargs.items() if name in self.names}
        try:
            return self._tokenizer.apply_chat_template(
                [self._readable(message) for message in messages],
                tools=tools,
                chat_template=self._dated(self._tokenizer.get_chat_template(tools=tools)),
                tokenize=False,
                add_generation_prompt=ending == "new",
                continue_final_message=ending == "open",
                **read,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            reason = str(error).partition("Final message to continue")[0]  # the whole chat follows
            raise InputError(f"the model's chat template refuses it: {reason}") from None

    @cached_property
    def source(self) -> str:
        """Its Jinja text. Some models have a second template, for tools, and this has both."""
        sources = self._tokenizer.chat_template
        return "\n".join(sources.values()) if isinstance(sources, dict) else sources

    @cached_property
    def names(self) -> frozenset[str]:
        """The variables that the template reads, among which are its arguments."""
        from jinja2 import Environment, meta

        environment = Environment(extensions=["jinja2.ext.loopcontrols"])
        sources = self._tokenizer.chat_template
        names: set[str] = set()
        for source in sources.values() if isinstance(sources, dict) else [sources]:
            tree = environment.parse(_GENERATION_TAG.sub("", source))
            names |= meta.find_undeclared_variables(tree)
        return frozenset(names)

    @cached_property
    def assistant_header(self) -> str:
        """What opens the assistant's turn, without any think tags."""
        asked = self._probe([_USER], "closed")
        prompted = self.apply([_USER])
        if asked and asked != prompted and prompted.startswith(asked):
            start = len(asked)
        else:
            start = prompted.rfind("\0") + 1
        header = _LAST_THINK_TAGS.sub("", prompted[start:])
        # A new turn may begin with words that a finished turn lacks.
        answered, found, _ = self._probe([_USER, _ASSISTANT], "closed").partition("\1")
        finished = _LAST_THINK_TAGS.sub("", answered[start:])
        shared = os.path.commonprefix([header, finished])  # noqa: RUF071 - these are no paths
        return shared if found and shared.strip() else header

    @cached_property
    def end_of_turn(self) -> str:
        """What first shows that the assistant's turn is over, such as <|im_end|>."""
        text = self._probe([_USER, _ASSISTANT, _USER], "new")
        between = text.partition("\1")[2].partition("\0")[0]
        marker = _MARKER.search(between)
        return marker[0] if marker else between.strip()

    @cached_property
    def end_of_call(self) -> str:
        """The first marker between a turn that calls a tool and the tool's result, if any."""
        call = {"type": "function", "id": "123456789", "function": {"name": "f", "arguments": {}}}
        messages: Messages = [_USER, {**_ASSISTANT, "tool_calls": [call]}]
        answered = self._probe([*messages, {"role": "tool", "content": "\0"}], "new")
        marker = _MARKER.search(answered.removeprefix(self._probe(messages, "closed")))
        return marker[0] if marker else ""

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether it writes a tool call's JSON text as it is. Most quote it again, or fail."""
        arguments = '{"a":1}'
        function = {"name": "f", "arguments": arguments}
        call = {"type": "function", "id": "123456789", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        return arguments in self._probe([_USER, message], "closed")

    def _readable(self, message: dict[str, Any]) -> dict[str, Any]:
        """A message in the form that this template takes."""
        if message["role"] == "developer" and not self._shows_developer:
            message = message | {"role": "system"}
        if self._needs_parts or IMAGES in message:
            return as_parts(message, lambda _: {"type": "image"})
        return message

    def _probe(self, messages: Messages, ending: Ending) -> str:
        """A sample chat's text, or nothing if the template refuses it."""
        try:
            return self.apply(messages, ending)
        except InputError:
            return ""

    def _dated(self, source: str) -> str:
        """The source with the run's date written in, since transformers' clock can't be set."""
        if "strftime_now" not in source:
            return source
        return _DATE.sub(lambda call: json.dumps(self._now.strftime(call[2])), source)
