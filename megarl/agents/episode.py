"""One episode: the object that an agent gets, and running an agent on it."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable

from megarl.agents.generation import Generate, Line
from megarl.agents.outcome import Outcome
from megarl.config.agents import Agents
from megarl.config.data import Data
from megarl.data.prompts import Prompt
from megarl.data.rendering import Chat
from megarl.data.tokenizer import Tokenizer


class Context:
    """What all episodes of a worker share. Close it when the worker ends."""

    def __init__(self, settings: Agents, data: Data, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.data = data
        self.tokenizer = tokenizer

    async def close(self) -> None:
        """Ends the threads and the server that episodes started."""


class Episode:
    """A prompt's episode under way."""

    def __init__(
        self, prompt: Prompt, generate: Generate, context: Context, max_response_tokens: int
    ) -> None:
        self.outcome = Outcome(messages=Chat.of(prompt.row, context.data).messages)
        self._prompt = prompt
        self._generate = generate
        self._context = context
        self._max_response_tokens = max_response_tokens

    async def answer(self) -> None:
        """Samples one turn after the prompt."""
        line = Line(self._prompt.ids.tolist())
        turn = await self._generate(line.prompt_ids, self._max_response_tokens, ())
        line.add([], turn)
        text = self._context.tokenizer.decode_response(turn.ids)
        self.outcome.lines.append(line)
        self.outcome.texts.append(text)
        self.outcome.messages = [*self.outcome.messages, {"role": "assistant", "content": text}]
        self.outcome.counts["turns"] += 1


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
    episode = Episode(prompt, generate, context, max_response_tokens)
    playing = asyncio.ensure_future(agent(episode))
    expiry = asyncio.ensure_future((expired or asyncio.Event()).wait())
    try:
        await asyncio.wait([playing, expiry], return_when=asyncio.FIRST_COMPLETED)
    finally:
        expiry.cancel()
        playing.cancel()
        await asyncio.wait([playing])
    if playing.cancelled():
        episode.outcome.ending = "time"
    elif playing.exception():
        episode.outcome.ending = "error"
        episode.outcome.error = "".join(traceback.format_exception(playing.exception()))
    return episode.outcome
