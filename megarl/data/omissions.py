"""Finding, before a run starts, what a model's template would leave out of its prompts."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.config.data import Data
from megarl.data.rendering import Chat, Renderer
from megarl.data.row import SYSTEM_ROLES, Messages
from megarl.data.store import Extras, Rows
from megarl.data.template import ChatTemplate
from megarl.errors import InputError

_COMMON_MARKERS = (
    *("<|im_start|>", "<|start_header_id|>", "<|user|>", "<|start|>"),
    *("<\uff5cUser\uff5c>", "<start_of_turn>", "[INST]"),
)
_MISSPELT_ABOVE = 0.85  # how alike two names must be, by difflib's ratio


class Remark(NamedTuple):
    """Something that the user should hear about some rows of a file."""

    text: str  # goes on from "N prompt(s)"
    first: int
    rows: int

    def note(self, file: Rows) -> str:
        return f"{self.rows} prompt(s) {self.text}, the first at {file[self.first].where}"


def find_omissions(rows: Rows, renderer: Renderer, settings: Data) -> list[Remark]:
    """Refuses a row that would lose a message or its tools, and remarks on lesser losses."""
    own = renderer.template.user_marker if renderer.template else ""
    markers = [own, *_COMMON_MARKERS] if own else []
    has_own_marker = rows.containing(markers[:1])
    remarks: dict[str, Remark] = {}

    def examine(index: int, count: int, check: Callable[[Chat], Iterator[str]]) -> None:
        row = rows[index]
        try:
            texts = list(check(Chat.of(row, settings)))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        for text in texts:
            earlier = remarks.get(text, Remark(text, index, 0))
            remarks[text] = earlier._replace(rows=earlier.rows + count)

    for index, count in _representatives(rows, has_own_marker):
        examine(index, count, lambda chat: _omissions(chat, renderer, settings))

    # A string with the model's marker stands as it is, so only an addition can go wrong.
    bare = np.array([not kind.roles and kind.extras == Extras() for kind in rows.kinds])[rows.kind]
    adds = bool(settings.system_prompt or settings.template_kwargs)
    suspects = has_own_marker & (~bare | adds)
    foreign = [marker for marker in markers if marker != own]
    suspects |= rows.containing(foreign) & ~has_own_marker
    for index in np.flatnonzero(suspects).tolist():
        examine(index, 1, lambda chat: _stray_markers(chat, renderer, markers))
    return list(remarks.values())


def _representatives(rows: Rows, is_marked: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The first row and the size of each set of rows that a template treats alike."""
    shapes: dict[object, int] = {}
    numbers = [shapes.setdefault((kind.roles, kind.extras), len(shapes)) for kind in rows.kinds]
    sets = np.array(numbers)[rows.kind] * 2 + is_marked
    _, firsts, sizes = np.unique(sets, return_index=True, return_counts=True)
    return sorted(zip(firsts.tolist(), sizes.tolist(), strict=True))


def _omissions(chat: Chat, renderer: Renderer, settings: Data) -> Iterator[str]:
    text = renderer.render(chat).text
    messages = chat.messages
    systems = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    if settings.system_prompt and settings.system_prompt not in systems:
        yield "have a system prompt of their own, which takes the place of data.system_prompt"
    if renderer.template is None or not renderer.uses_template(chat):
        for name in chat.kwargs:
            yield f"get no chat template, so its argument {name} does nothing"
        if renderer.template is None and chat.system:
            yield "have the system prompt as their first line, for want of a chat template"
        return
    yield from _unread_arguments(chat, renderer.template)
    without = {
        "tools": replace(chat, tools=None),
        "documents": replace(
            chat, kwargs={n: v for n, v in chat.kwargs.items() if n != "documents"}
        ),
    }
    for name, lesser in without.items():
        if lesser != chat and text == _text_or_none(lesser, renderer):
            raise InputError(
                f'the model\'s chat template leaves out its "{name}". Use a model whose template '
                f"takes {name}, or remove them and put them in the prompt's text."
            )
    _refuse_lost_messages(chat, renderer)
    if any("tool_calls" in message for message in messages):
        without_calls = replace(chat, prompt=_without_calls(messages))
        if text == _text_or_none(without_calls, renderer):
            yield 'have "tool_calls", which the model\'s chat template leaves out'


def _stray_markers(chat: Chat, renderer: Renderer, markers: list[str]) -> Iterator[str]:
    if not renderer.uses_template(chat):
        renderer.render(chat)  # it refuses what can't be added to the text
        return
    for marker in markers:
        if any(marker in message["content"] for message in chat.messages):
            yield f"have {marker} in their text, and get the chat template around it"
            return


def _unread_arguments(chat: Chat, template: ChatTemplate) -> Iterator[str]:
    """A recipe may serve several models, so only an argument that is surely wrong is refused."""
    for name, value in chat.kwargs.items():
        if name in template.names:
            if isinstance(value, str) and value.lower() in ("true", "false"):
                raise InputError(
                    f"the template argument {name} is the text {value!r}, which a template "
                    f"doesn't take for {value.lower()}. Write it without quotes."
                )
            continue
        close = difflib.get_close_matches(name.lower(), template.names, 1, _MISSPELT_ABOVE)
        if close:
            raise InputError(
                f"the model's chat template has no argument {name}. Did you mean {close[0]}? "
                "Correct it in data.template_kwargs, or in the row."
            )
        yield f"have the template argument {name}, which the model's chat template doesn't read"


def _refuse_lost_messages(chat: Chat, renderer: Renderer) -> None:
    """Tags each message but the assistant's, which templates may shorten on purpose."""
    tags = {}
    tagged = []
    for number, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            tag = f"@message{number}@"
            tags[tag] = message["role"]
            message = message | {"content": message["content"] + tag}
        tagged.append(message)
    text = _text_or_none(replace(chat, prompt=tagged), renderer)
    for tag, role in tags.items():
        if text is not None and tag not in text:
            raise InputError(
                f"the model's chat template leaves out its {role} message. "
                "Put that text in a message that the template takes, such as the user's."
            )


def _without_calls(messages: Messages) -> Messages:
    return [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]


def _text_or_none(chat: Chat, renderer: Renderer) -> str | None:
    """The text of a chat that was altered for a comparison, unless the template refuses it."""
    try:
        return renderer.render(chat).text
    except InputError:
        return None
