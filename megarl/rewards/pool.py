"""Scoring in other processes, while the caller goes on generating."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from megarl.cluster.signals import JOB_SIGNALS
from megarl.config.functions import source_files
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import RunError
from megarl.rewards.scorer import Score
from megarl.rewards.waiting import GRACE_SECONDS, IMPORT_SECONDS, Stopwatch, connection, socket_pair

Sources = dict[Path, bytes]
_START = "import sys; sys.path[:] = sys.argv[2:]; from megarl.rewards.worker import main; main()"
_POLL_SECONDS = 0.25
_STOPPED_SECONDS = 3.0  # a suspended job's processes don't all wake at once
_EXIT_SECONDS = 10.0


class Pool(Protocol):
    """Workers that score responses, on this node or on others."""

    size: int  # workers
    seconds: float  # that they have spent so far

    def submit(self, key: Any, row: Row, response: str) -> None: ...

    def ready(self, seconds: float = 0) -> dict[Any, Score]:
        """Hands over the scores so far. With none, it first waits up to so long for one."""

    def close(self) -> None: ...


def read_sources(settings: Reward) -> Sources:
    """The text of the users' rewards and of their own modules, as it is at this moment."""
    paths = {path for reference in settings.references for path in source_files(reference)}
    return {path: path.read_bytes() for path in paths}


class RewardPool:
    """Workers on this node. They start when there is work for them. Any thread may call it."""

    def __init__(self, settings: Reward, share: int = 1, sources: Sources | None = None) -> None:
        """`share` is the number of pools on this node.

        Every worker runs `sources`, however late it starts. By default they are read now.
        """
        self.size = settings.workers_on(len(os.sched_getaffinity(0)) // share)
        self._settings = settings
        self._sources = read_sources(settings) if sources is None else sources
        self._tasks = queue.SimpleQueue[tuple[Hashable, Row, str] | None]()
        self._changed = threading.Condition()  # guards all below
        self._waiting: set[Hashable] = set()
        self._scores: dict[Hashable, Score] = {}
        self._threads: list[threading.Thread] = []
        self._workers: set[_Worker] = set()
        self._closed = False
        self.seconds = 0.0

    def submit(self, key: Hashable, row: Row, response: str) -> None:
        """Queues a response, and never waits. No other that is still here may have its `key`."""
        with self._changed:
            if self._closed:
                raise ValueError("the pool is closed")
            if key in self._waiting or key in self._scores:
                raise ValueError(f"{key} came twice")
            self._waiting.add(key)
            self._tasks.put((key, row, response))
            if len(self._threads) < min(len(self._waiting), self.size):
                thread = threading.Thread(target=self._feed, daemon=True)
                self._threads.append(thread)
                thread.start()

    def ready(self, seconds: float = 0) -> dict[Any, Score]:
        with self._changed:
            self._changed.wait_for(lambda: self._scores, seconds)
            return self._hand_over()

    def collect(self) -> dict[Hashable, Score]:
        """Waits for all that was submitted, and hands it over."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self._waiting)
            if self._waiting:
                raise RunError(f"Scoring was stopped with {len(self._waiting)} responses left.")
            return self._hand_over()

    def close(self) -> None:
        """Drops what is unscored. No process is left when it returns."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for worker in self._workers:
                worker.hang_up()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _hand_over(self) -> dict[Hashable, Score]:
        scores = self._scores
        self._scores = {}
        return scores

    def _feed(self) -> None:
        """Keeps one worker busy, and replaces it when it fails. It has a thread of its own."""
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # a starting worker inherits this
        worker = None
        for key, row, response in iter(self._tasks.get, None):
            if self._closed:
                break
            began = time.monotonic()
            try:
                worker = worker or self._start()
                score = worker.score(row, response)
            except Exception as error:
                score = _lost(error, row)
                self._stop(worker)
                worker = None
            with self._changed:
                if not self._closed:
                    self._scores[key] = score
                    self._waiting.remove(key)
                self.seconds += time.monotonic() - began
                self._changed.notify_all()
        self._stop(worker)

    def _start(self) -> "_Worker":
        worker = _Worker(self._settings, self._sources)
        with self._changed:
            self._workers.add(worker)
            if self._closed:
                worker.hang_up()
        return worker

    def _stop(self, worker: "_Worker | None") -> None:
        if worker:
            with self._changed:
                self._workers.remove(worker)
            worker.close()


class _StuckError(Exception):
    """A worker that lives, but doesn't answer."""


def _lost(error: Exception, row: Row) -> Score:
    if isinstance(error, _StuckError):
        return Score.failure("timeout", row, str(error))
    trace = "".join(traceback.format_exception(error))
    return Score.failure("error", row, f"Its worker was lost:\n{trace}")


class _Worker:
    """The pool's end of a fresh interpreter: a fork would inherit CUDA and our threads' locks."""

    def __init__(self, settings: Reward, sources: Sources) -> None:
        self._unsent_setup: object = (settings, sources, os.getpid())
        self._socket, theirs = socket_pair()
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            )
        self._channel = connection(self._socket)

    def score(self, row: Row, response: str) -> Score:
        try:
            if self._unsent_setup:
                self._receive(IMPORT_SECONDS)
                self._channel.send(self._unsent_setup)
                self._unsent_setup = None
            self._channel.send((row, response))
            message = self._receive(0)
            while not isinstance(message, Score):  # it is the seconds until the next message
                message = self._receive(message)
            return message
        except BlockingIOError:
            raise self._give_up("halted in the middle of a message") from None

    def _receive(self, seconds: float) -> Any:
        stopwatch = Stopwatch()
        last_seen_running = 0.0
        while not self._channel.poll(_POLL_SECONDS):
            waited = stopwatch.read()
            if self._process.status() != psutil.STATUS_STOPPED:
                last_seen_running = waited
            if waited - last_seen_running > _STOPPED_SECONDS:
                raise self._give_up("was stopped by a signal")
            if waited > seconds + GRACE_SECONDS:
                raise self._give_up(f"gave no answer for {waited:.0f} s")
        return self._channel.recv()

    def _give_up(self, why: str) -> _StuckError:
        self._kill()
        name = f"process {self._process.pid} on {socket.gethostname()}"
        return _StuckError(f"Its reward worker, {name}, {why}. A new one takes its place.")

    def hang_up(self) -> None:
        """Tells it to end all that it started, and then itself."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(psutil.Error):
            self._process.resume()

    def close(self) -> None:
        self.hang_up()
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._kill()
        with contextlib.suppress(psutil.TimeoutExpired):  # the kernel may hold it, as on a dead NFS
            self._process.wait(_EXIT_SECONDS)
        self._channel.close()
        self._socket.close()

    def _kill(self) -> None:
        """Its descendants go first: without it, those in other sessions could not be found."""
        with contextlib.suppress(psutil.Error):
            for process in self._process.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def count_failures(failed: Sequence[Score]) -> str:
    """The failures by status, as in `2 timeout, 1 error`."""
    counts = Counter(score.status for score in failed)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def check_failures(failed: Sequence[Score], total: int, settings: Reward) -> None:
    """Stops the run if too many of `total` rewards failed through no fault of the response."""
    broken = [score for score in failed if score.status != "ok" and not score.excused]
    if broken and len(broken) / total > settings.max_failed_share:
        raise RunError(
            f"{len(broken)} of {total} rewards failed ({count_failures(broken)}), which is more "
            f"than reward.max_failed_share={settings.max_failed_share:g}. The first:\n"
            + broken[0].detail
        )
