"""A rank's end of an episode worker's process."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from megarl.cluster.signals import JOB_SIGNALS, signal_name
from megarl.rollout.episodes.messages import Command, Report, Setup
from megarl.rollout.episodes.supervisor import CLOSE_SECONDS

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from megarl.rollout.episodes.supervisor import main; main()"
)


class WorkerProcess:
    """Starts a worker. Two threads carry the messages, so a stuck worker never blocks the rank."""

    def __init__(self, setup: Setup, first_call: int) -> None:
        self.has_exited = False  # and all its reports have been taken
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever default a library has set
        theirs.setblocking(True)
        arguments = [str(theirs.fileno()), str(first_call), *map(str, sys.path)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # until it has its handlers
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._channel = Connection(os.dup(self._socket.fileno()))
        self._outbox = queue.SimpleQueue[Setup | Command | None]()
        # Not a SimpleQueue, whose `get` can miss its timeout for ever after a signal.
        self._inbox = queue.Queue[Report | None]()
        self._outbox.put(setup)
        self._threads = [
            threading.Thread(target=carry, name="episodes", daemon=True)
            for carry in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def receive(self, seconds: float) -> list[Report]:
        """The reports so far. With none, it first waits up to so long for one."""
        reports: list[Report] = []
        with contextlib.suppress(queue.Empty):
            while not self.has_exited:
                report = self._inbox.get(timeout=0 if reports else seconds)
                if report is None:
                    self.has_exited = True
                else:
                    reports.append(report)
        return reports

    def close(self) -> str:
        """Ends the worker and all that it started. Returns how it ended, in words."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        if self._process.returncode is None:
            self._wait()
        for thread in self._threads:
            thread.join()
        self._channel.close()
        self._socket.close()
        code = self._process.returncode
        number = -code if code < 0 else code - 128
        if number in signal.valid_signals():
            return f"died of {signal_name(number)}"
        return f"exited with {code}"

    def _wait(self) -> None:
        """The supervisor leaves nothing in its group, unless it is stuck or was killed itself."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * CLOSE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._channel.send(message)

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._inbox.put(self._channel.recv())
        finally:
            self._inbox.put(None)
