"""The pool's end of a reward worker: starting it, asking it, and ending it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from megarl.config.reward import Reward
from megarl.rewards.response import Exchange, Task
from megarl.rewards.waiting import GRACE_SECONDS, IMPORT_SECONDS, Stopwatch, connection, socket_pair

Sources = dict[Path, bytes]
_START = "import sys; sys.path[:] = sys.argv[2:]; from megarl.rewards.worker import main; main()"
_POLL_SECONDS = 0.25
_STOPPED_SECONDS = 3.0  # a suspended job's processes don't all wake at once
_EXIT_SECONDS = 10.0


class StuckError(Exception):
    """A worker that lives, but doesn't answer."""


class WorkerProcess:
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

    def ask(self, request: Task | Exchange) -> Any:
        """The worker's answer, as `worker.py` describes it."""
        try:
            if self._unsent_setup:
                self._receive(IMPORT_SECONDS)
                self._channel.send(self._unsent_setup)
                self._unsent_setup = None
            self._channel.send(request)
            message = self._receive(0)
            while isinstance(message, float):  # it is the seconds until the next message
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

    def _give_up(self, why: str) -> StuckError:
        self._kill()
        name = f"process {self._process.pid} on {socket.gethostname()}"
        return StuckError(f"Its reward worker, {name}, {why}. A new one takes its place.")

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
