"""Running a call's child process, from a script, a notebook or a rank of torchrun."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from megarl.cluster.launch import signal_rank
from megarl.cluster.local import STORE_PREFIX_VARIABLE
from megarl.cluster.signals import JOB_SIGNALS, handling
from megarl.config import objects

_LAST_OUTPUT_SECONDS = 5.0  # a process that a user's function left behind may hold the pipe open
_calls = itertools.count()


def run_child(folder: Path) -> int:
    """Runs the child to its end, and returns its status."""
    environment = os.environ | {
        objects.FOLDER_VARIABLE: str(folder),
        STORE_PREFIX_VARIABLE: f"megarl-call-{next(_calls)}",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONUNBUFFERED": "1",
    }
    sys.stdout.flush()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "megarl.api", str(folder)],
        env=environment,
        stdin=subprocess.DEVNULL,
        # A notebook replaces these streams, and shows only what is written to its own.
        stdout=None if sys.stdout is sys.__stdout__ else subprocess.PIPE,
        stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
        start_new_session=True,  # so that it hears Ctrl-C once, from here
    )
    with _relaying(process.stdout, sys.stdout), _relaying(process.stderr, sys.stderr):
        if "WORLD_SIZE" in os.environ and threading.current_thread() is threading.main_thread():
            return _wait_as_rank(process)
        return _wait(process)


def _wait(process: subprocess.Popen[bytes]) -> int:
    """After an exception, such as Ctrl-C's, the run first saves. A second one ends it at once."""
    try:
        return process.wait()
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        process.send_signal(signal.SIGINT if is_interrupt else signal.SIGTERM)
        process.wait()
        raise
    finally:
        signal_rank(process, signal.SIGKILL)


def _wait_as_rank(process: subprocess.Popen[bytes]) -> int:
    """Holds back a signal that would end this process, until the run has saved.

    A launcher may end the whole job as soon as its own children are gone.
    """
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    unhandled = [number for number in JOB_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    with handling(unhandled, pass_on):
        status = _wait(process)
    if received:
        signal.raise_signal(received[0])
    return status


@contextmanager
def _relaying(pipe: IO[bytes] | None, stream: TextIO) -> Iterator[None]:
    """Copies the pipe's lines to the stream, if there is a pipe."""
    if pipe is None:
        yield
        return

    def relay() -> None:
        with pipe:
            for line in pipe:
                print(line.decode(errors="replace"), end="", file=stream, flush=True)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_LAST_OUTPUT_SECONDS)
