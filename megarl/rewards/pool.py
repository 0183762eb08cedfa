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
from multiprocessing.connection import Connection
from typing import Any, Protocol

from megarl.cluster.signals import JOB_SIGNALS
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import RunError
from megarl.rewards.scorer import Score

_START = "import sys; sys.path[:] = sys.argv[2:]; from megarl.rewards.worker import main; main()"


class Pool(Protocol):
    size: int  # workers
    seconds: float  # that they have spent so far

    def submit(self, key: Any, row: Row, response: str) -> None: ...

    def ready(self, seconds: float = 0) -> dict[Any, Score]:
        """Hands over the scores so far. With none, it first waits up to so long for one."""

    def close(self) -> None: ...


class RewardPool:
    """Any thread may call it. Workers start when there is work for them."""

    def __init__(self, settings: Reward, share: int = 1) -> None:
        """`share` is the number of pools on this node."""
        self.size = settings.workers_on(len(os.sched_getaffinity(0)) // share)
        self._settings = settings
        self._tasks = queue.SimpleQueue[tuple[Hashable, Row, str] | None]()
        self._changed = threading.Condition()  # guards all below
        self._waiting: set[Hashable] = set()
        self._scores: dict[Hashable, Score] = {}
        self._threads: list[threading.Thread] = []
        self._workers: set[_Worker] = set()
        self._closed, self.seconds = False, 0.0

    def submit(self, key: Hashable, row: Row, response: str) -> None:
        """Never waits. `key` must differ from every other that is not yet handed over."""
        with self._changed:
            if self._closed or key in self._waiting or key in self._scores:
                raise ValueError("the pool is closed" if self._closed else f"{key} came twice")
            self._waiting.add(key)
            self._tasks.put((key, row, response))
            if len(self._threads) < min(len(self._waiting), self.size):
                self._threads.append(threading.Thread(target=self._feed, daemon=True))
                self._threads[-1].start()

    def ready(self, seconds: float = 0) -> dict[Any, Score]:
        with self._changed:
            self._changed.wait_for(lambda: self._scores, seconds)
            scores, self._scores = self._scores, {}
            return scores

    def collect(self) -> dict[Hashable, Score]:
        """Waits for all that was submitted, and hands it over."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self._waiting)
            if self._waiting:
                raise RunError(f"Scoring was stopped with {len(self._waiting)} responses left.")
            scores, self._scores = self._scores, {}
            return scores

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

    def _feed(self) -> None:
        """One thread for each worker."""
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # a starting worker inherits this
        worker = None
        while (task := self._tasks.get()) and not self._closed:
            (key, row, response), began = task, time.monotonic()
            try:
                worker = worker or self._start()
                began = time.monotonic()
                score = worker.score(row, response)
            except Exception:
                lost = f"Its worker was lost:\n{traceback.format_exc()}"
                score = Score.failure("error", row, lost)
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
        worker = _Worker(self._settings)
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


class _Worker:
    """The pool's end of a fresh interpreter: a fork would inherit CUDA and our threads' locks."""

    def __init__(self, settings: Reward) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever default a library has set
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            )
        self._channel = Connection(os.dup(self._socket.fileno()))
        self._channel.send((settings, os.getpid()))

    def score(self, row: Row, response: str) -> Score:
        self._channel.send((row, response))
        score: Score = self._channel.recv()
        return score

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()  # on which it ends all that it started, and then itself
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._channel.close()
        self._socket.close()


def count_failures(failed: Sequence[Score]) -> str:
    """As in `2 timeout, 1 error`."""
    return ", ".join(f"{n} {name}" for name, n in Counter(s.status for s in failed).most_common())


def check_failures(failed: Sequence[Score], total: int, settings: Reward) -> None:
    """Stops the run if too many of `total` rewards failed through no fault of the response."""
    broken = [score for score in failed if score.status != "ok" and not score.excused]
    if broken and len(broken) / total > settings.max_failed_share:
        raise RunError(
            f"{len(broken)} of {total} rewards failed ({count_failures(broken)}), which is more "
            f"than reward.max_failed_share={settings.max_failed_share:g}. The first:\n"
            + broken[0].detail
        )
