"""One episode: the object that an agent gets, and running an agent on it."""

import asyncio
import copy
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megarl.agents.conversation import LIMIT_MESSAGES, Ask, Conversation, Limits, Reply
from megarl.agents.generation import Generate
from megarl.agents.messages import checked
from megarl.agents.outcome import Outcome
from megarl.agents.schemas import schemas_of
from megarl.agents.threads import UserCode, describe_error
from megarl.agents.writer import Message, Writer
from megarl.config.agents import Agents
from megarl.config.data import Data
from megarl.data.prompts import Prompt
from megarl.data.rendering import Chat
from megarl.data.row import Messages
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.monitor.console import warn

if TYPE_CHECKING:
    from megarl.agents.endpoint import Endpoint


class EpisodeEnded(Exception):
    """A model call came too late: its episode is over."""


class Context:
    """What all episodes of a worker share. Close it when the worker ends."""

    def __init__(self, settings: Agents, data: Data, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.data = data
        self.writer = Writer(tokenizer, settings, data)
        self.user_code = UserCode()
        self._endpoint: Endpoint | None = None
        self._starting = threading.Lock()
        self._warned: set[str] = set()

    def warn_once(self, fact: str, error: Exception | None) -> None:
        """Shows the first of a kind of fault, of which the others are only counted."""
        if fact not in self._warned:
            self._warned.add(fact)
            warn(f"{fact}\n{describe_error(error).rstrip()}" if error else fact)

    def endpoint(self, loop: asyncio.AbstractEventLoop) -> "Endpoint":
        """The endpoint, which starts to serve on `loop` when an agent first asks for it."""
        with self._starting:
            if self._endpoint is None:
                from megarl.agents.endpoint import Endpoint

                self._endpoint = Endpoint(self.settings, loop)
            return self._endpoint

    def release(self, episode: "Episode") -> None:
        """Ends an episode's key."""
        if self._endpoint is not None:
            self._endpoint.release(episode)

    async def close(self, seconds: float = 0.0) -> None:
        """Ends the threads and the server. Users' code that still runs gets so long to clean up."""
        await self.user_code.close(seconds)
        if self._endpoint is not None:
            await self._endpoint.close()
            self._endpoint = None


class Episode:
    """A prompt's episode under way.

    A user's agent has `row`, `messages`, `chat`, `base_url` and `api_key`, from any thread. The
    rest belongs to the loop that runs the episode.
    """

    def __init__(
        self, prompt: Prompt, generate: Generate, context: Context, max_response_tokens: int
    ) -> None:
        self.id = uuid.uuid4().hex
        self.prompt = prompt
        self.context = context
        self.ended = False
        chat = Chat.of(prompt.row, context.data)
        if not isinstance(chat.prompt, str):
            chat = replace(chat, prompt=checked(chat.prompt))
        self.messages = copy.deepcopy(chat.messages)
        self.row_tools = chat.tools
        line_tokens = context.data.max_prompt_tokens + max_response_tokens
        limits = Limits(line_tokens, max_response_tokens, context.settings.max_turns)
        self.conversation = Conversation(prompt, chat, context.writer, generate, limits)
        self.outcome = self.conversation.outcome
        self._loop = asyncio.get_running_loop()
        self._turns: set[asyncio.Task[Reply]] = set()

    @cached_property
    def row(self) -> dict[str, Any]:
        """Every column of the row, as this episode's own copy."""
        row = self.prompt.row
        generated = {"prompt": row.prompt, "answer": row.ground_truth}  # those have no file
        return copy.deepcopy(row.columns or generated | {"data_source": row.data_source})

    @property
    def base_url(self) -> str:
        return self.context.endpoint(self._loop).base_url

    @property
    def api_key(self) -> str:
        """The key that names this episode to the endpoint, until it ends."""
        return self.context.endpoint(self._loop).key_of(self)

    def chat(self, messages: Messages, tools: Any = None) -> Any:
        """The assistant's next message. Async code awaits it, and plain code just gets it."""
        ask = Ask(checked(messages), schemas_of(tools))

        def submit() -> Future[Reply]:
            return asyncio.run_coroutine_threadsafe(self.turn(ask), self._loop)

        async def awaited() -> Message:
            reply = await asyncio.wrap_future(submit())
            return copy.deepcopy(reply.message)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return awaited()
        return copy.deepcopy(submit().result().message)

    async def turn(self, ask: Ask) -> Reply:
        """Samples a turn for a caller that may outlive the episode."""
        if self.ended:
            raise EpisodeEnded("The episode has ended.")
        task = asyncio.create_task(self.conversation.turn(ask))
        self._turns.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if self.ended:
                raise EpisodeEnded("The episode has ended.") from None
            raise
        finally:
            self._turns.discard(task)

    async def answer(self) -> None:
        """Samples one turn after the prompt: the simplest agent."""
        await self.conversation.turn(Ask(self.messages, self.row_tools))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the time inside as spent on tools or the environment."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.outcome.wait_seconds += time.monotonic() - start

    @contextmanager
    def timing(self, tool: str) -> Iterator[None]:
        """Counts the time inside as that tool's."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.outcome.tool_seconds[tool] += time.monotonic() - start

    async def end(self) -> None:
        """Ends its key, and the calls that its agent has left under way."""
        self.ended = True
        self.context.release(self)
        for task in self._turns:
            task.cancel()
        await asyncio.gather(*self._turns, return_exceptions=True)


Agent = Callable[[Episode], Awaitable[None]]


async def run_episode(
    agent: Agent,
    prompt: Prompt,
    generate: Generate,
    context: Context,
    max_response_tokens: int,
    expired: asyncio.Event | None = None,
) -> Outcome:
    """Runs an episode to its end, or until `expired` is set. The agent's faults don't raise."""
    try:
        episode = Episode(prompt, generate, context, max_response_tokens)
    except InputError as fault:
        return Outcome(ending="error", error=f"{prompt.row.where}: {fault}")
    playing = asyncio.ensure_future(agent(episode))
    expiry = asyncio.ensure_future((expired or asyncio.Event()).wait())
    try:
        await asyncio.wait([playing, expiry], return_when=asyncio.FIRST_COMPLETED)
    finally:
        expiry.cancel()
        playing.cancel()
        await episode.end()
        await asyncio.wait([playing])  # it closes its environment
    outcome = episode.outcome
    if playing.cancelled():
        outcome.ending = "time"
        return outcome
    error = playing.exception()
    if error is None:
        return outcome
    report = describe_error(error)
    # A limit is an ordinary end. Through the endpoint it comes as any exception of the client's.
    refusal = LIMIT_MESSAGES.get(outcome.ending)
    if refusal is None or refusal not in report:
        outcome.ending = "error"
        outcome.error = report
    return outcome
