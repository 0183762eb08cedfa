"""The episode worker: a process in which each episode is a coroutine. It needs no torch."""

import asyncio
import atexit
import contextlib
import faulthandler
import itertools
import json
import os
import resource
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from megarl.agents.episode import Agent, Context, run_episode
from megarl.agents.generation import Line, Turn
from megarl.agents.loading import load_agent
from megarl.agents.outcome import Outcome
from megarl.config import functions, user_code
from megarl.data.episode import Course, Transcript
from megarl.data.image_processor import Placed
from megarl.data.sample import Key
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rollout.episodes.messages import (
    Alive,
    Answer,
    Ask,
    Command,
    Ended,
    Expire,
    LineRecord,
    Ready,
    Report,
    Setup,
    Start,
    Withdraw,
)

_HEARTBEAT_SECONDS = 1.0
_UNWIND_SECONDS = 5.0  # at the end, for tools and agents to finish or to clean up


@dataclass(frozen=True)
class _NumberedTurn(Turn):
    call: int


class Worker:
    """Plays episodes on the running loop, and passes their model calls to `send`."""

    def __init__(
        self, agent: Agent, context: Context, send: Callable[[Report], None], first_call: int
    ) -> None:
        self._agent = agent
        self._context = context
        self._send = send
        self._call_numbers = itertools.count(first_call)
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._expiries: dict[Key, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, command: Command) -> None:
        """An episode may have ended, or withdrawn its call, while a command was on its way."""
        match command:
            case Start():
                self._expiries[command.episode] = asyncio.Event()
                task = asyncio.create_task(self._play(command))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            case Expire() if command.episode in self._expiries:
                self._expiries[command.episode].set()
            case Answer() if command.call in self._answers:
                answer = self._answers[command.call]
                if not answer.done():
                    answer.set_result(command)

    async def close(self) -> None:
        """Ends the episodes under way, which close their environments."""
        for expiry in self._expiries.values():
            expiry.set()
        await asyncio.gather(*self._tasks)
        await self._context.close(_UNWIND_SECONDS)

    async def _play(self, start: Start) -> None:
        episode = start.episode
        try:
            outcome = await run_episode(
                self._agent,
                start.prompt,
                partial(self._generate, episode),
                self._context,
                start.max_response_tokens,
                self._expiries[episode],
            )
            report = ended(episode, outcome)
        except Exception:  # such as messages that can't be written as JSON
            report = ended(episode, Outcome(ending="error", error=traceback.format_exc()))
        del self._expiries[episode]
        self._send(report)

    async def _generate(
        self,
        episode: Key,
        ids: Sequence[int],
        max_tokens: int,
        stop: Sequence[str],
        images: Sequence[Placed],
        known: int,
    ) -> Turn:
        call = next(self._call_numbers)
        self._answers[call] = asyncio.get_running_loop().create_future()
        strings = tuple(string for string in stop if string)
        context = np.array(ids, np.int32)
        self._send(Ask(episode, call, context, max_tokens, strings, tuple(images), known))
        try:
            answer = await self._answers[call]
        except asyncio.CancelledError:
            self._send(Withdraw(call))
            raise
        finally:
            del self._answers[call]
        return _NumberedTurn(answer.ids, answer.finish, call)


def ended(episode: Key, outcome: Outcome) -> Ended:
    """An outcome as plain data, which the rank can read without the users' code."""
    course = Course(
        ending=outcome.ending,
        error=outcome.error,
        num_turns=outcome.num_turns,
        counts={str(event): count for event, count in outcome.counts.items()},
        generate_seconds=outcome.generate_seconds,
        wait_seconds=outcome.wait_seconds,
        tool_seconds=dict(outcome.tool_seconds),
    )
    transcript = Transcript(
        messages=_plain(outcome.messages),
        prompt_messages=outcome.prompt_messages,
        texts=outcome.texts,
        reward=outcome.reward,
        reward_is_final=outcome.reward_is_final,
        extras={str(name): float(value) for name, value in outcome.extras.items()},
        extra_info=_plain(outcome.extra_info),
    )
    return Ended(episode, [_record(line) for line in outcome.lines], course, transcript)


def _record(line: Line) -> LineRecord:
    return LineRecord(
        prompt_ids=np.array(line.prompt_ids, np.int32),
        response_ids=np.array(line.response_ids, np.int32),
        spans=np.array(line.spans, np.int32),
        calls=[turn.call for turn in line.turns if isinstance(turn, _NumberedTurn)],
    )


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def work(descriptor: int, first_call: int) -> NoReturn:
    """Serves the rank at the other end of a socket, until it hangs up."""
    faulthandler.enable(all_threads=False)  # a crash in C shows the line that led to it
    channel = Connection(descriptor)
    os.register_at_fork(after_in_child=channel.close)  # a tool may fork
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # sockets for each episode
    with contextlib.suppress(OSError):  # if the node runs out of memory, we go before the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = channel.recv()
        user_code.pin(setup.sources)
        # A spawned process first imports its parent's main module, which must bring the pins.
        sys.modules["__main__"].__spec__ = functions.__spec__
        # Not `asyncio.run`, which would wait at its end for the threads of tools that hang.
        asyncio.new_event_loop().run_until_complete(_serve(setup, channel, first_call))
    atexit._run_exitfuncs()  # the users' code may have left its clean-up there
    os._exit(0)


async def _serve(setup: Setup, channel: Connection, first_call: int) -> None:
    config = setup.config
    try:
        context = Context(config.rollout, config.data, Tokenizer(setup.tokenizer_folder))
        agent = load_agent(context, config.reward.sandbox)
    except InputError as error:
        channel.send(Ready(str(error)))
        return

    def send(report: Report) -> None:
        with contextlib.suppress(OSError):  # the rank has hung up, and `read` will notice
            channel.send(report)

    loop = asyncio.get_running_loop()
    worker = Worker(agent, context, send, first_call)
    hung_up = asyncio.Event()

    def read() -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(worker.handle, channel.recv())
        finally:
            loop.call_soon_threadsafe(hung_up.set)

    def beat() -> None:
        send(Alive())
        loop.call_later(_HEARTBEAT_SECONDS, beat)

    threading.Thread(target=read, daemon=True).start()
    send(Ready())
    beat()
    await hung_up.wait()
    await worker.close()
