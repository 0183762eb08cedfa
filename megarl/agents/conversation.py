"""An episode's model calls: which line each continues, its limits, and its turn as a message."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from megarl.agents import formats
from megarl.agents.formats import Call
from megarl.agents.generation import Generate, Line, Turn
from megarl.agents.messages import gist
from megarl.agents.outcome import Outcome
from megarl.agents.writer import Message, Writer, Written
from megarl.data.image_processor import Placed
from megarl.data.prompts import Prompt
from megarl.data.rendering import Chat
from megarl.data.row import Messages, Tools
from megarl.data.sample import Finish
from megarl.errors import InputError

_LONGEST_TOKEN_CHARS = 256  # text that can't fit even so is not worth tokenising
LIMIT_MESSAGES = {
    "turns": "The episode has used its rollout.max_turns model calls.",
    "tokens": "These messages leave no room for a reply within the maximum context length, "
    "which data.max_prompt_tokens and rollout.max_response_tokens set.",
}


class Limits(NamedTuple):
    """What an episode may use."""

    line_tokens: int
    response_tokens: int  # of each line, after its prompt
    turns: int | None


class LimitReached(Exception):
    """The episode has no turn left, or these messages leave no room for one."""

    def __init__(self, limit: Literal["turns", "tokens"]) -> None:
        super().__init__(LIMIT_MESSAGES[limit])
        self.limit = limit


class Ask(NamedTuple):
    """One model call."""

    messages: Messages  # checked
    tools: Tools | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()  # left out of the message, and kept in the ids
    # Whether the caller answers a malformed call. If not, that call stays in the message's text.
    answers_malformed: bool = False

    @property
    def history(self) -> Messages:
        """The messages before the turn. A last one of the assistant's is the turn's own start."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages


class Reply(NamedTuple):
    """A turn, for its caller."""

    message: Message
    calls: list[Call]  # those of the message
    text: str  # all that was sampled, as a reward sees it
    finish: Finish
    read_tokens: int
    sampled_tokens: int


@dataclass(eq=False)
class _Branch:
    """A line with the messages that it stands for."""

    line: Line
    tools: Tools | None
    prompt_messages: int
    gists: list[str] = field(default_factory=list)
    busy: bool = False  # a call is adding to it


class Conversation:
    """Takes an episode's turns, and records them in its outcome."""

    def __init__(
        self, prompt: Prompt, row: Chat, writer: Writer, generate: Generate, limits: Limits
    ) -> None:
        self.outcome = Outcome(messages=row.messages)
        self._prompt = prompt
        self._row = row
        self._writer = writer
        self._generate = generate
        self._limits = limits
        self._branches: list[_Branch] = []
        self._under_way = 0

    @property
    def has_turns_left(self) -> bool:
        begun = self.outcome.counts["turns"] + self._under_way
        return self._limits.turns is None or begun < self._limits.turns

    async def turn(self, ask: Ask) -> Reply:
        """Samples a turn. If the call is cancelled or refused, the lines stay as they were."""
        if not ask.history:
            raise InputError("The chat has only the assistant's message. Put a user's before it.")
        if ask.tools and ask.tools != self._row.tools:
            self._writer.check_tools()
        gists = [gist(message) for message in ask.messages]
        try:
            branch, inserted, room = self._prepare(ask, gists)
        except LimitReached as reached:
            self.outcome.ending = reached.limit
            raise
        before = [*branch.line.prompt_ids, *branch.line.response_ids]
        ids = [*before, *inserted.ids]
        images = (*branch.line.images, *(image.shifted(len(before)) for image in inserted.images))
        turn = await self._sample(branch, ids, min(room, ask.max_tokens or room), ask.stop, images)
        branch.line.images = images
        if branch.line.turns:
            self.outcome.counts["observations"] += 1
        else:
            self._branches.append(branch)
            self.outcome.lines.append(branch.line)
        branch.line.add(inserted.ids, turn)

        text = self._writer.tokenizer.decode_response(turn.ids)
        message, calls = self._read(inserted.opening, _before_stop(text, ask.stop), turn, ask)
        branch.gists = [*gists[: len(ask.history)], gist(message)]
        self.outcome.messages = [*ask.history, message]
        self.outcome.prompt_messages = branch.prompt_messages
        self.outcome.texts.append(text)
        self.outcome.counts["turns"] += 1
        is_full = turn.finish == "length" and len(turn.ids) >= room
        self.outcome.ending = "tokens" if is_full else "done"
        return Reply(message, calls, text, turn.finish, len(ids), len(turn.ids))

    def _prepare(self, ask: Ask, gists: list[str]) -> tuple[_Branch, Written, int]:
        """The branch for a call, what to insert in it first, and the tokens left to sample."""
        limits = self._limits
        if not self.has_turns_left:
            raise LimitReached("turns")
        branch = self._extended_by(ask, gists)
        if branch is None:
            prompt = self._new_prompt(ask)
            branch = _Branch(Line(prompt.ids, images=prompt.images), ask.tools, len(ask.history))
            inserted = Written([], prompt.opening)
        else:
            history = ask.messages[: len(branch.gists)]
            new = ask.messages[len(branch.gists) :]
            _refuse_huge(new, limits.response_tokens)
            last_id = branch.line.response_ids[-1]
            inserted = self._writer.between(self._row, history, last_id, new, ask.tools)
        line = branch.line
        most = min(limits.response_tokens, limits.line_tokens - len(line.prompt_ids))
        room = most - len(line.response_ids) - len(inserted.ids)
        if room < 1:
            raise LimitReached("tokens")
        return branch, inserted, room

    def _extended_by(self, ask: Ask, gists: list[str]) -> _Branch | None:
        """The longest branch whose messages the call's begin with."""
        if ask.messages[-1]["role"] == "assistant":
            return None
        free = [one for one in self._branches if not one.busy and one.tools == ask.tools]
        extended = [one for one in free if gists[: len(one.gists)] == one.gists]
        return max(extended, key=lambda one: len(one.gists), default=None)

    def _new_prompt(self, ask: Ask) -> Written:
        if ask.messages == self._row.messages and ask.tools == self._row.tools:
            return Written(self._prompt.ids.tolist(), self._prompt.row.opening, self._prompt.images)
        _refuse_huge(ask.messages, self._limits.line_tokens)
        return self._writer.prompt(self._row, ask.messages, ask.tools)

    async def _sample(
        self,
        branch: _Branch,
        ids: list[int],
        max_tokens: int,
        stop: Sequence[str],
        images: Sequence[Placed],
    ) -> Turn:
        line = branch.line
        known = len(line.prompt_ids) + len(line.response_ids) if line.turns else 0
        branch.busy = True
        self._under_way += 1
        start = time.monotonic()
        try:
            return await self._generate(ids, max_tokens, stop, images, known)
        finally:
            self.outcome.generate_seconds += time.monotonic() - start
            self._under_way -= 1
            branch.busy = False

    def _read(self, opening: str, text: str, turn: Turn, ask: Ask) -> tuple[Message, list[Call]]:
        """A turn's message and its calls. A turn that was cut short makes no call."""
        tool_format = self._writer.tool_format
        whole = opening + text
        parsed = formats.parse(whole, tool_format, ask.tools if turn.finish == "stop" else None)
        if any(call.malformed for call in parsed.calls):
            self.outcome.counts["malformed_calls"] += 1
            if not ask.answers_malformed:
                parsed = formats.parse(whole, tool_format, None)
        message: Message = {"role": "assistant", "content": parsed.content}
        if not (self._writer.knows_thinking or parsed.calls):
            message["content"] = whole  # its template would lose a field of thinking
        elif parsed.thinking:
            message["reasoning_content"] = parsed.thinking
        if parsed.calls:
            turn_number = self.outcome.counts["turns"]
            message["tool_calls"] = [
                _as_entry(call, f"c{turn_number:04}{place:04}")
                for place, call in enumerate(parsed.calls)
            ]
        return message, parsed.calls


def _as_entry(call: Call, call_id: str) -> dict[str, Any]:
    function = {"name": call.name or "unknown", "arguments": call.arguments or {}}
    return {"id": call_id, "type": "function", "function": function}


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.find(one) for one in stop if one in text), default=None)]


def _refuse_huge(messages: Messages, tokens: int) -> None:
    if sum(len(message["content"]) for message in messages) > tokens * _LONGEST_TOKEN_CHARS:
        raise LimitReached("tokens")
