"""Scoring in other processes, while the caller goes on generating."""

import itertools
import os
import queue
import signal
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from megarl.cluster.signals import JOB_SIGNALS
from megarl.config.functions import source_files
from megarl.config.reward import Reward
from megarl.errors import RunError
from megarl.monitor.console import warn
from megarl.rewards.response import Exchange, Task
from megarl.rewards.retries import Call
from megarl.rewards.score import Score
from megarl.rewards.worker_process import Sources, StuckError, WorkerProcess


class Pool(Protocol):
    """Workers that call reward functions, on this node or on others."""

    size: int  # workers
    seconds: float  # that they have spent so far

    def submit(self, key: Any, task: Task) -> None: ...

    def ready(self, seconds: float = 0) -> dict[Any, list[Score]]:
        """Hands over the scores so far. With none, it first waits up to so long for one."""

    def close(self) -> None: ...


def read_sources(settings: Reward) -> Sources:
    """The text of the users' rewards and of their own modules, as it is at this moment."""
    paths = {path for reference in settings.references for path in source_files(reference)}
    return {path: path.read_bytes() for path in paths}


class RewardPool:
    """Workers on this node. They start when there is work for them. Any thread may call it.

    Each of `size` workers makes one call at a time. One more makes all the async calls.
    """

    def __init__(self, settings: Reward, share: int = 1, sources: Sources | None = None) -> None:
        """`share` is the number of pools on this node.

        Every worker runs `sources`, however late it starts. By default they are read now.
        """
        self.size = settings.workers_on(len(os.sched_getaffinity(0)) // share)
        self._settings = settings
        self._sources = read_sources(settings) if sources is None else sources
        self._plain_calls = queue.SimpleQueue[Call | None]()
        self._async_calls = queue.SimpleQueue[Call | None]()
        self._closed = threading.Event()
        self._changed = threading.Condition()  # guards all below
        self._waiting: set[Hashable] = set()
        self._scores: dict[Hashable, list[Score]] = {}
        self._plain_threads: list[threading.Thread] = []
        self._async_threads: list[threading.Thread] = []  # at most one
        self._workers: set[WorkerProcess] = set()
        self.seconds = 0.0

    def submit(self, key: Hashable, task: Task) -> None:
        """Queues a task, and never waits. No other that is still here may have its `key`."""
        call = Call(key, task, self._settings.retries_of(task.reference))
        with self._changed:
            if self._closed.is_set():
                raise ValueError("the pool is closed")
            if key in self._waiting or key in self._scores:
                raise ValueError(f"{key} came twice")
            self._waiting.add(key)
            if not task.is_async:
                self._queue_plain(call)
                return
            self._async_calls.put(call)
            if not self._async_threads:
                self._async_threads.append(_start_thread(self._feed_async))

    def ready(self, seconds: float = 0) -> dict[Any, list[Score]]:
        with self._changed:
            self._changed.wait_for(lambda: self._scores, seconds)
            scores = self._scores
            self._scores = {}
            return scores

    def close(self) -> None:
        """Drops what is unscored. No process is left when it returns."""
        with self._changed:
            self._closed.set()
            for worker in self._workers:
                worker.hang_up()
        self._async_calls.put(None)
        for _ in self._plain_threads:
            self._plain_calls.put(None)
        for thread in self._plain_threads + self._async_threads:
            thread.join()

    def _queue_plain(self, call: Call) -> None:
        """Call it with the lock held."""
        self._plain_calls.put(call)
        if len(self._plain_threads) < min(len(self._waiting), self.size):
            self._plain_threads.append(_start_thread(self._feed_plain))

    def _finish(self, call: Call) -> None:
        with self._changed:
            if not self._closed.is_set():
                self._scores[call.key] = call.scores
                self._waiting.remove(call.key)
            self._changed.notify_all()

    def _feed_plain(self) -> None:
        """Keeps one worker busy, and replaces it when it fails. It has a thread of its own."""
        worker = None
        for call in iter(self._plain_calls.get, None):
            began = time.monotonic()
            while not call.is_done and not self._closed.wait(call.seconds_to_wait):
                try:
                    worker = worker or self._start()
                    call.record(worker.ask(call.task))
                except Exception as error:
                    call.record(_lost(error, call.task))
                    self._stop(worker)
                    worker = None
            if self._closed.is_set():
                break
            with self._changed:
                self.seconds += time.monotonic() - began
            self._finish(call)
        self._stop(worker)

    def _feed_async(self) -> None:
        """Keeps async calls in flight in one worker. It has a thread of its own.

        A call keeps its place while it waits for another try, so that a busy server gets a rest.
        """
        worker = None
        numbers = itertools.count()
        unsent: list[Call] = []
        sent: dict[int, Call] = {}
        while self._admit(unsent, len(sent)):
            due = {next(numbers): call for call in unsent if not call.seconds_to_wait}
            starting = set(due.values())
            unsent = [call for call in unsent if call not in starting]
            sent |= due
            try:
                worker = worker or self._start()
                answer = worker.ask(Exchange({number: call.task for number, call in due.items()}))
            except Exception as error:
                answer = _describe(error)
                self._stop(worker)
                worker = None
            if isinstance(answer, str):
                self._repeat_alone(list(sent.values()), answer)
                sent = {}
                continue
            for number, scores in answer.items():
                call = sent.pop(number)
                call.record(scores)
                if call.is_done:
                    self._finish(call)
                else:
                    unsent.append(call)
        self._stop(worker)

    def _admit(self, unsent: list[Call], sent: int) -> bool:
        """Adds queued calls up to the limit, and waits if there is no work. False once closed."""
        while len(unsent) + sent < self._settings.calls_in_flight:
            if (unsent or sent) and self._async_calls.empty():
                break
            call = self._async_calls.get()
            if call is None:
                break
            unsent.append(call)
        return not self._closed.is_set()

    def _repeat_alone(self, calls: list[Call], reason: str) -> None:
        """Gives a lost process's calls to the plain workers, where only the guilty one fails."""
        with self._changed:
            if self._closed.is_set():
                return
            for call in calls:
                self._queue_plain(call)
        warn(f"{len(calls)} async reward call(s) lost their process, and run again apart. {reason}")

    def _start(self) -> WorkerProcess:
        worker = WorkerProcess(self._settings, self._sources)
        with self._changed:
            self._workers.add(worker)
            if self._closed.is_set():
                worker.hang_up()
        return worker

    def _stop(self, worker: WorkerProcess | None) -> None:
        if worker:
            with self._changed:
                self._workers.remove(worker)
            worker.close()


def _start_thread(feed: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # a starting worker inherits this
        feed()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _describe(error: Exception) -> str:
    if isinstance(error, StuckError):
        return str(error)
    return "Its worker was lost:\n" + "".join(traceback.format_exception(error))


def _lost(error: Exception, task: Task) -> list[Score]:
    return task.failures("timeout" if isinstance(error, StuckError) else "error", _describe(error))


def count_failures(failed: Sequence[Score]) -> str:
    """The failures by status, as in `2 timeout, 1 error`."""
    counts = Counter(score.status for score in failed)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def check_failures(failed: Sequence[Score], total: int, settings: Reward) -> None:
    """Stops the run if too many of `total` rewards failed through no fault of the response."""
    broken = [score for score in failed if score.is_broken]
    if broken and len(broken) / total > settings.max_failed_share:
        raise RunError(
            f"{len(broken)} of {total} rewards failed ({count_failures(broken)}), which is more "
            f"than reward.max_failed_share={settings.max_failed_share:g}. The first:\n"
            + broken[0].detail
        )
