"""A process of the reward pool.

It scores nothing itself. It forks a child that does, and watches the clock and the child's memory,
so the limits hold even when a reward is stuck in C. Orphans pass to it, so it can end them all.

The pool watches it in turn. Before each wait, it sends the pool the seconds that the wait may take.
It answers a `Task` with a list of scores. It answers an `Exchange` with such lists by number, or
with the reason why all the calls in flight are lost.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from megarl.cluster.signals import JOB_SIGNALS
from megarl.cluster.streams import outlive_readers
from megarl.config import functions, user_code
from megarl.config.reward import Reward
from megarl.rewards.async_calls import AsyncCalls
from megarl.rewards.response import Exchange, Task
from megarl.rewards.sandbox import kernel
from megarl.rewards.score import Score, Status
from megarl.rewards.scorer import Scorer, over_limit, time_limit
from megarl.rewards.waiting import IMPORT_SECONDS, Stopwatch, connection, socket_pair

_ALGEBRA = "megarl.rewards.algebra"
_POLL_SECONDS = 0.1
_EXCHANGE_SECONDS = 1.0  # for an exchange itself, beside the time that a call may block it


class _ChildLostError(Exception):
    """The child has died, or has passed a limit."""

    def __init__(self, status: Status, reason: str) -> None:
        self.status = status
        self.reason = reason


class _NeedsAlgebra(BaseException):
    """Ends a comparison, so that the parent imports sympy: off the clock, and only once."""


class _Watcher:
    """Passes the pool's requests to a child, and replaces the child when it fails."""

    def __init__(self, pool: Connection, settings: Reward, owner: int) -> None:
        self._pool = pool
        self._settings = settings
        self._owner = owner
        self._child: psutil.Process | None = None

    def serve(self) -> NoReturn:
        while True:
            while not self._pool.poll(1):
                self._check_owner()
            request = self._pool.recv()
            if isinstance(request, Exchange):
                self._pool.send(self._exchange(request))
            else:
                self._pool.send(self._score(request))

    def _exchange(self, exchange: Exchange) -> dict[int, list[Score]] | str:
        try:
            if self._child is None:
                self._fork()
            self._check_child()  # it answers too soon for the checks of a wait
            seconds = time_limit(self._settings) + _EXCHANGE_SECONDS
            scores: dict[int, list[Score]] = self._ask(exchange, seconds)
        except _ChildLostError as lost:
            self.end_children()
            return lost.reason
        return scores

    def _score(self, task: Task) -> list[Score]:
        try:
            if self._child is None or self._reap() is not None:
                self._fork()
            scores: list[Score] | None = self._ask(task, time_limit(self._settings, task))
        except _ChildLostError as lost:
            self.end_children()
            return over_limit(task, lost.status, lost.reason)
        if scores is not None:
            return scores
        self.end_children()
        self._pool.send(IMPORT_SECONDS)
        importlib.import_module(_ALGEBRA)
        return self._score(task)

    def _fork(self) -> None:
        self.end_children()
        ours, theirs = socket_pair()
        pid = os.fork()
        if pid == 0:
            self._pool.close()
            ours.close()
            _run_child(Connection(theirs.detach()), self._settings)
        with ours, theirs:
            self._channel = connection(ours)
        self._child = psutil.Process(pid)
        problem = self._ask(None, IMPORT_SECONDS)
        if problem:
            raise _ChildLostError("error", problem)

    def _ask(self, task: Task | Exchange | None, seconds: float) -> Any:
        """The child's answer to a task. With no task, its first word: why it can't score, if so."""
        assert self._child is not None
        self._pool.send(float(seconds))
        if task is not None:
            with contextlib.suppress(OSError):  # the checks below find out what became of it
                self._channel.send(task)
        stopwatch = Stopwatch()
        while True:
            pause = min(max(seconds - stopwatch.read(), 0), _POLL_SECONDS)
            ready = wait([self._pool, self._channel], pause)
            if self._pool in ready:  # it never sends before it has its answer
                raise EOFError
            self._check_owner()
            if ready:
                with contextlib.suppress(EOFError, OSError):
                    return self._channel.recv()
                time.sleep(0.01)  # it is dying
            self._check_child()
            if stopwatch.read() >= seconds:
                what = "to import" if task is None else "(reward.timeout_s)"
                raise _ChildLostError("timeout", f"It took more than {seconds:g} s {what}.")

    def _check_child(self) -> None:
        assert self._child is not None
        code = self._reap()
        if code is not None:
            how = f"died of {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
            raise _ChildLostError("error", f"Its process {how}.")
        most = self._settings.memory_gib
        if self._child.memory_info().rss > most * 2**30:
            raise _ChildLostError("error", f"It took more than reward.memory_gib={most:g}.")

    def _check_owner(self) -> None:
        if os.getppid() != self._owner:  # a fork of the owner may be holding the channel open
            raise EOFError

    def _reap(self) -> int | None:
        """Clears dead orphans away. Returns the child's exit code if it has one."""
        assert self._child is not None
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return None
            if pid == self._child.pid:
                return os.waitstatus_to_exitcode(status)

    def end_children(self) -> None:
        self._child = None
        with contextlib.suppress(ChildProcessError):  # once none is left
            while True:
                if os.waitpid(-1, os.WNOHANG)[0]:
                    continue
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.005)


def _run_child(channel: Connection, settings: Reward) -> NoReturn:
    """The child's whole life. A process that the reward forks ends here too, with its own code."""
    code = 1
    try:
        _score_all(channel, settings)
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _score_all(channel: Connection, settings: Reward) -> None:
    """Answers each request with its scores, or with None where it needs the algebra."""
    with contextlib.suppress(OSError):
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):  # if the node runs out of memory, we go before the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A reward may fork, and come back here twice. A second answer would go to the next sample.
    pid = os.getpid()
    os.register_at_fork(after_in_child=channel.close)
    answer: object = ""
    try:
        scorer = Scorer(settings, before_algebra=_require_algebra)
    except Exception as error:
        if os.getpid() == pid:
            channel.send(str(error))
        return
    async_calls = AsyncCalls(scorer, time_limit(settings))
    while os.getpid() == pid:
        channel.send(answer)
        request = channel.recv()
        if isinstance(request, Exchange):
            answer = async_calls.exchange(request.tasks)
            continue
        try:
            answer = scorer.run(request)
        except _NeedsAlgebra:
            answer = None


def _require_algebra() -> None:
    if _ALGEBRA not in sys.modules:
        raise _NeedsAlgebra


def _work(pool: Connection) -> None:
    pool.send(0.0)  # we have started, and can read a message of any size
    settings, sources, owner = pool.recv()
    user_code.pin(sources)
    # A spawned process first imports its parent's main module. This one brings the pinned sources.
    sys.modules["__main__"].__spec__ = functions.__spec__
    watcher = _Watcher(pool, settings, owner)
    try:
        watcher.serve()
    finally:
        watcher.end_children()


def main() -> None:
    outlive_readers()  # a reward may print
    for number in JOB_SIGNALS:  # not SIG_IGN, which the programs that we start would inherit
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with contextlib.suppress(OSError):
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    with contextlib.suppress(OSError):  # if we are stopped when the pool dies, we wake to tidy up
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGCONT)
    with contextlib.suppress(EOFError, ConnectionError):  # the pool has hung up
        _work(Connection(int(sys.argv[1])))
    os._exit(0)  # tidying sympy away would keep the pool waiting
