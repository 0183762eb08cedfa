"""A process that ends a rank whose interpreter is stuck, so that none of its threads can.

A timer within the rank, such as faulthandler's, would also end a rank that was only suspended.
"""

import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_DUMP_SIGNAL = signal.SIGURG  # harmless, should it come late
_PERIOD = 0.5


@contextlib.contextmanager
def guarded(name: str) -> Iterator[Callable[[float], None]]:
    """Yields `extend(seconds)`. This process is killed unless it calls that again in time."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def extend(seconds: float) -> None:
        with contextlib.suppress(OSError):  # a run can do without its guard
            os.write(writer, f"{seconds}\n".encode())

    # As a script that needs the standard library alone, it starts in milliseconds.
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), name]
    process = subprocess.Popen(
        command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True
    )
    os.close(reader)
    faulthandler.register(_DUMP_SIGNAL, file=2)
    try:
        yield extend
    finally:
        process.kill()
        process.wait()
        os.close(writer)
        faulthandler.unregister(_DUMP_SIGNAL)


def _guard(pid: int, name: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # SLURM signals every process
    allowed = float("inf")
    silent = 0.0
    while os.getppid() == pid:
        ready, _, _ = select.select([0], [], [], _PERIOD)
        if ready:
            lines = os.read(0, 1 << 16).split()
            if not lines:
                return
            allowed = float(lines[-1])
            silent = 0.0
        elif silent >= allowed:
            _kill(pid, f"error: {name} is stuck: its interpreter has not run for {allowed:g} s.\n")
            return
        elif not _is_suspended(pid):
            silent += _PERIOD  # not by the clock, since this process may be suspended too


def _is_suspended(pid: int) -> bool:
    with contextlib.suppress(OSError):
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        return state in (b"T", b"t")  # by a signal, or by a debugger
    return False


def _kill(pid: int, message: str) -> None:
    with contextlib.suppress(OSError):
        _, has_room, _ = select.select([], [2], [], _PERIOD)
        if has_room:
            os.write(2, message.encode(errors="backslashreplace"))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _DUMP_SIGNAL)
        time.sleep(2 * _PERIOD)  # for the stacks to be written
        if os.getppid() == pid:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), sys.argv[2])
