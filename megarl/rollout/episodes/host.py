"""A rank's episodes: it hands them to the worker, keeps their time, and outlives its deaths."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megarl.agents.loading import references
from megarl.cluster import leaving
from megarl.config.functions import source_files
from megarl.config.schema import Config
from megarl.data.image import Image
from megarl.data.prompts import Prompt
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.errors import InputError, RunError
from megarl.monitor.console import warn
from megarl.rollout.calls import Call, EpisodeRequest
from megarl.rollout.episodes.messages import (
    Answer,
    Ask,
    Ended,
    Expire,
    Ready,
    Report,
    Setup,
    Start,
    Withdraw,
)
from megarl.rollout.episodes.process import WorkerProcess
from megarl.rollout.episodes.samples import episode_sample, lost_sample, new_part

GRACE_SECONDS = 30.0  # for the worker to end an episode or a tool's call that has had its time
MAX_DEATHS = 8  # of workers in a row, with no episode finished in between
_NARROWING = 8  # after a death, so many times fewer episodes run at once
_LONGEST_GAP_SECONDS = 10.0  # between two polls. The rest is taken for a suspension of the job


class Progress(NamedTuple):
    """What the episodes have done since the last poll."""

    calls: list[Call]  # for the engine
    withdrawn: list[Key]  # calls that nobody waits for any more
    finished: list[Sample]


@dataclass
class _Playing:
    """An episode in the worker."""

    request: EpisodeRequest
    deadline: float  # on the host's clock
    expired: bool = False
    calls_made: int = 0
    turns: dict[int, Sample] = field(default_factory=dict)  # by the number of their call
    images: dict[str, Image] = field(default_factory=dict)  # by digest


def call_seed(episode_seed: int, calls_before: int) -> int:
    """An episode's first call has the seed of a plain response, and each later one its own."""
    if not calls_before:
        return episode_seed
    state = np.random.SeedSequence([episode_seed, calls_before]).generate_state(1, np.uint64)
    return int(state[0]) >> 1  # to fit an int64


class EpisodeHost:
    """Turns requests for episodes into calls for an engine, and finished calls into samples.

    A worker that dies takes its episodes with it. They start again, fewer at a time, until the
    one that kills a worker runs alone. Only that one fails.
    """

    def __init__(self, config: Config, tokenizer_folder: Path) -> None:
        """Returns while the worker is still starting."""
        paths = {path for name in references(config.rollout) for path in source_files(name)}
        self._setup = Setup(config, tokenizer_folder, {path: path.read_bytes() for path in paths})
        self._time_limit = config.rollout.episode_timeout_s
        self._seconds = 0.0  # the episodes' clock
        self._last_poll: float | None = None  # None while the clock stands
        self._heard_at = 0.0  # when the worker last reported

        self._queued = deque[EpisodeRequest]()
        self._playing: dict[Key, _Playing] = {}
        self._asks: dict[int, Ask] = {}  # the calls that the engine has, by number
        self._next_call = 0
        self._suspects = deque[EpisodeRequest]()  # to start again, before any other
        self._most_suspects = 0  # that may run at once. 0: there are none
        self._deaths = 0  # in a row
        self._is_closed = False
        self._lock = threading.Lock()  # a signal's thread may close it during a poll
        self._start_worker()
        leaving.cleanups.add(self.close)

    def __len__(self) -> int:
        """The number of episodes that `poll` has yet to return."""
        return len(self._queued) + len(self._suspects) + len(self._playing)

    @property
    def are_playing(self) -> bool:
        return bool(self._playing)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            assert isinstance(request, EpisodeRequest)
            self._queued.append(request)

    def poll(self, seconds: float) -> Progress:
        """With no news from the worker, it first waits up to so long for some."""
        progress = Progress([], [], [])
        with self._lock:
            if not self._is_closed:
                self._advance(seconds, progress)
                return progress
        time.sleep(seconds)
        return progress

    def answer(self, turns: Iterable[Sample]) -> None:
        """Takes the samples of finished calls."""
        for turn in turns:
            call = turn.key.member
            ask = self._asks.pop(call, None)
            if ask is None or ask.episode not in self._playing:  # withdrawn
                continue
            assert turn.finish is not None
            self._playing[ask.episode].turns[call] = new_part(turn, ask.known)
            self._worker.send(Answer(call, turn.response_ids.tolist(), turn.finish))

    def pause(self) -> None:
        """Stops the episodes' clock until the next poll."""
        self._last_poll = None

    def close(self) -> None:
        """Returns once the environments are closed, and the worker's processes have ended."""
        self._is_closed = True  # before the lock, which a polling thread would hardly ever yield
        with self._lock:
            self._worker.close()
        leaving.cleanups.discard(self.close)

    def _advance(self, seconds: float, progress: Progress) -> None:
        self._advance_clock()
        self._start_episodes()
        for report in self._worker.receive(seconds):
            self._heard_at = self._seconds
            self._handle(report, progress)
        if self._worker.has_exited:
            self._replace_worker(progress, "error")
        elif self._is_overdue():
            self._replace_worker(progress, "time", "stopped answering")
        elif self._is_held_by_tool():
            self._replace_worker(progress, "error", "was blocked for over rollout.tool_timeout_s")

    def _start_worker(self) -> None:
        self._worker = WorkerProcess(self._setup, self._next_call)
        self._is_ready = False
        self._ready_by = self._seconds + 60 * self._setup.config.run.start_minutes

    def _advance_clock(self) -> None:
        now = time.monotonic()
        if self._last_poll is not None:
            self._seconds += min(now - self._last_poll, _LONGEST_GAP_SECONDS)
        self._last_poll = now

    def _start_episodes(self) -> None:
        if not self._is_ready:
            return
        if not self._suspects and not self._playing:
            self._most_suspects = 0
        while self._suspects and len(self._playing) < self._most_suspects:
            self._start(self._suspects.popleft())
        while self._queued and not self._most_suspects:
            self._start(self._queued.popleft())

    def _start(self, request: EpisodeRequest) -> None:
        images = {each.digest: each.image for each in request.images}
        self._playing[request.key] = _Playing(
            request, self._seconds + self._time_limit, images=images
        )
        prompt = Prompt(request.row, request.ids, request.images)
        self._worker.send(Start(request.key, prompt, request.sampling.max_tokens))

    def _handle(self, report: Report, progress: Progress) -> None:
        match report:
            case Ready() if report.problem:
                raise InputError(report.problem)
            case Ready():
                self._is_ready = True
            case Ask():
                progress.calls.append(self._call(report))
            case Withdraw() if report.call in self._asks:
                episode = self._asks.pop(report.call).episode
                progress.withdrawn.append(Key(episode.group, report.call))
            case Ended():
                playing = self._playing.pop(report.episode)
                progress.finished.append(episode_sample(playing.request, report, playing.turns))
                self._deaths = 0

    def _call(self, ask: Ask) -> Call:
        playing = self._playing[ask.episode]
        request = playing.request
        seed = call_seed(request.seed, playing.calls_made)
        playing.calls_made += 1
        self._asks[ask.call] = ask
        self._next_call = ask.call + 1
        sampling = replace(request.sampling, max_tokens=ask.max_tokens)
        key = Key(ask.episode.group, ask.call)
        # Each call brings its own copy of every image so far.
        images = tuple(
            replace(each, image=playing.images.setdefault(each.digest, each.image))
            for each in ask.images
        )
        return Call(key, ask.ids, sampling, seed, request.trains, ask.stop, images=images)

    def _is_overdue(self) -> bool:
        """Expires the episodes that have had their time. Returns whether the worker is stuck."""
        if not self._is_ready:
            return self._seconds > self._ready_by
        for episode, playing in self._playing.items():  # by their deadlines
            if self._seconds < playing.deadline:
                break
            if self._seconds > playing.deadline + GRACE_SECONDS and playing.expired:
                return True
            if not playing.expired:
                playing.expired = True
                self._worker.send(Expire(episode))
        return False

    def _is_held_by_tool(self) -> bool:
        """A tool that keeps the interpreter's lock stops the worker, and so its own time limit."""
        rollout = self._setup.config.rollout
        if not (rollout.tools and self._is_ready):
            return False
        return self._seconds - self._heard_at > rollout.tool_timeout_s + GRACE_SECONDS

    def _replace_worker(self, progress: Progress, ending: str, symptom: str = "") -> None:
        """`symptom` is that of a worker that is still running."""
        how_it_ended = self._worker.close()
        cause = symptom or how_it_ended
        if not self._is_ready:
            raise RunError(f"The episode worker {cause} as it started. Its output may say why.")
        self._deaths += 1
        if self._deaths == MAX_DEATHS:
            raise RunError(
                f"The episode worker was lost {MAX_DEATHS} times in a row without finishing an "
                f"episode. The last time, it {cause}. Try the code with `megarl episodes`."
            )
        progress.withdrawn.extend(Key(ask.episode.group, ask.call) for ask in self._asks.values())
        self._asks = {}
        lost = [playing.request for playing in self._playing.values()]
        self._playing = {}
        warn(
            f"the episode worker {cause}. It left {len(lost)} episode(s) under way, without "
            "closing their environments. A new one takes over"
        )
        if len(lost) == 1:
            progress.finished.append(lost_sample(lost.pop(), ending, f"Its worker {cause}."))
        self._queued.extendleft(reversed(self._suspects))  # they weren't running, so are cleared
        self._suspects = deque(lost)
        self._most_suspects = max(len(lost) // _NARROWING, 1)
        self._start_worker()
