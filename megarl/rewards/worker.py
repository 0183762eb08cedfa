"""A process of the reward pool.

It scores nothing itself. It forks a child that does, and watches the clock and the child's memory,
so the limits hold even when a reward is stuck in C. Orphans pass to it, so it can end them all.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from megarl.cluster.signals import JOB_SIGNALS
from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.rewards.sandbox import kernel
from megarl.rewards.scorer import Score, Scorer, Status, over_limit, time_limit

_ALGEBRA = "megarl.rewards.algebra"
_IMPORT_SECONDS = 600.0  # for a user's file


class _ChildLost(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason


class _NeedsAlgebra(BaseException):
    """The parent imports it, off the clock and once for all its children."""


class _Watcher:
    def __init__(self, pool: Connection) -> None:
        self._pool = pool
        self._settings: Reward
        self._settings, self._owner = pool.recv()
        self._child: psutil.Process | None = None

    def serve(self) -> NoReturn:
        while True:
            while not self._pool.poll(1):
                self._check_owner()
            self._pool.send(self._score(*self._pool.recv()))

    def _score(self, row: Row, response: str) -> Score:
        try:
            if self._child is None or self._reap() is not None:
                self._fork()
            self._channel.send((row, response))
            score: Score | None = self._receive(time_limit(self._settings, row))
        except _ChildLost as lost:
            self.end_children()
            return over_limit(self._settings, lost.status, row, lost.reason)
        if score is None:
            self.end_children()
            importlib.import_module(_ALGEBRA)
        return score or self._score(row, response)

    def _fork(self) -> None:
        self.end_children()
        self._channel, theirs = Pipe()
        if (pid := os.fork()) == 0:
            try:
                self._pool.close()
                self._channel.close()
                _score_all(theirs, self._settings)
            except Exception as error:
                if not isinstance(error, EOFError):
                    traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        self._child = psutil.Process(pid)
        if problem := self._receive(_IMPORT_SECONDS):
            raise _ChildLost("error", problem)

    def _receive(self, seconds: float) -> Any:
        assert self._child is not None
        deadline, most = time.monotonic() + seconds, self._settings.memory_gib
        while True:
            pause = min(max(deadline - time.monotonic(), 0), 0.1)
            ready = wait([self._pool, self._channel], pause)
            if self._pool in ready:  # it never sends before it has its answer
                raise EOFError
            self._check_owner()
            if ready:
                with contextlib.suppress(EOFError, OSError):
                    return self._channel.recv()
                time.sleep(0.01)  # it is dying
            if (code := self._reap()) is not None:
                how = f"died of {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
                raise _ChildLost("error", f"Its process {how}.")
            if self._child.memory_info().rss > most * 2**30:
                raise _ChildLost("error", f"It took more than reward.memory_gib={most:g}.")
            if time.monotonic() >= deadline:
                raise _ChildLost("timeout", f"It took more than {seconds:g} s (reward.timeout_s).")

    def _check_owner(self) -> None:
        if os.getppid() != self._owner:  # a fork of the owner may be holding the channel open
            raise EOFError

    def _reap(self) -> int | None:
        """Clears dead orphans away. Returns the child's exit code if it has one."""
        assert self._child is not None
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            if dead[0] == self._child.pid:
                return os.waitstatus_to_exitcode(dead[1])
        return None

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


def _score_all(channel: Connection, settings: Reward) -> None:
    """The child. It answers None where it needs the algebra."""
    with contextlib.suppress(OSError):
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):  # if the node runs out of memory, we go before the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        scorer = Scorer(settings, before_algebra=_require_algebra)
    except Exception as error:
        return channel.send(str(error))
    channel.send("")
    while True:
        try:
            channel.send(scorer.score(*channel.recv()))
        except _NeedsAlgebra:
            channel.send(None)


def _require_algebra() -> None:
    if _ALGEBRA not in sys.modules:
        raise _NeedsAlgebra


def main() -> None:
    for number in JOB_SIGNALS:  # not SIG_IGN, which the programs that we start would inherit
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with contextlib.suppress(OSError):
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    with contextlib.suppress(EOFError, ConnectionError):  # the pool has hung up
        watcher = _Watcher(Connection(int(sys.argv[1])))
        try:
            watcher.serve()
        finally:
            watcher.end_children()
    os._exit(0)  # tidying sympy away would keep the pool waiting
