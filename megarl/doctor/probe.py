"""One check in a process of its own, because a broken driver, disk or network may never return."""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Generic, NamedTuple, NoReturn, TypeVar

import psutil

T = TypeVar("T")
_EXIT_SECONDS = 2.0  # a process that is stuck in the kernel outlasts SIGKILL
_REASON_CHARACTERS = 200


class Failure(NamedTuple):
    """Why a check has no result."""

    reason: str


class Probe(Generic[T]):
    """A fork that calls `check`, and keeps its locks and connections until `close`.

    The parent must never touch CUDA, which a fork can't use after that.
    """

    def __init__(self, check: Callable[[], T], seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._pipe, child_end = Pipe()
        pid = os.fork()
        if pid == 0:
            self._pipe.close()
            _serve(check, child_end, seconds)
        child_end.close()
        self._process = psutil.Process(pid)

    def result(self) -> T | Failure:
        if not self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
            return Failure(f"no answer in {self._seconds:.3g} s")
        try:
            result: T | Failure = self._pipe.recv()
        except EOFError:
            return Failure("the check's process crashed")
        return result

    def close(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
            self._process.wait(_EXIT_SECONDS)
        self._pipe.close()


def _serve(check: Callable[[], object], pipe: Connection, seconds: float) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds + _EXIT_SECONDS))  # in case the parent is killed
        try:
            result = check()
        except Exception as error:
            result = Failure(_reason(error))
        signal.alarm(0)
        pipe.send(result)
        pipe.poll(None)  # until the parent is gone
    finally:
        os._exit(0)


def _reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:_REASON_CHARACTERS].rstrip(". ")
