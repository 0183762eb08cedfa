"""The signals that stop a run: all that would end a process, but those that report its crash."""

import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_NAMES = "TERM USR1 INT HUP QUIT USR2 XCPU ALRM VTALRM PROF IO PWR STKFLT".split()  # noqa: SIM905
# A terminal or SLURM sends these to the whole job. Ranks save, and exit with 128 + the signal.
# Reward workers and replicas go on, since the step may still need them.
JOB_SIGNALS: tuple[int, ...] = (
    *(signal.Signals[f"SIG{name}"] for name in _NAMES),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
STOP_STATUSES = frozenset(128 + number for number in JOB_SIGNALS)
# Set for ranks whose launcher passes Ctrl-C on, so that they may hear one twice. It counts them.
SUPERVISED = "MEGARL_SUPERVISED"

_ALWAYS_HEEDED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO_SECONDS = 0.1


def signal_name(number: int) -> str:
    if signal.SIGRTMIN < number < signal.SIGRTMAX:
        return f"SIGRTMIN+{number - signal.SIGRTMIN}"
    return signal.Signals(number).name


def heeded_signals() -> list[int]:
    """The signals to take over: not one that is ignored, as under nohup, or has another use."""
    return [
        number
        for number in JOB_SIGNALS
        if number in _ALWAYS_HEEDED or signal.getsignal(number) == signal.SIG_DFL
    ]


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers:
            previous = signal.signal(number, handler)
            # None is a handler that was set from C, which Python can't put back.
            stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            signal.siginterrupt(number, False)
        yield


@contextmanager
def signal_socket() -> Iterator[tuple[socket.socket, socket.socket]]:
    """A pair of sockets. Each signal's number comes out of the first, for any thread to read.

    Python's own handlers would wait for the main thread to leave a collective.
    """
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            with handling(heeded_signals(), _leave_to_socket):
                yield reader, writer
        finally:
            signal.set_wakeup_fd(previous)


def asks_to_stop(number: int) -> bool:
    """Whether a number from the socket is a stop. Those of others' handlers come there too."""
    if number not in JOB_SIGNALS:
        return False
    return number in _ALWAYS_HEEDED or signal.getsignal(number) is _leave_to_socket


def _leave_to_socket(number: int, frame: FrameType | None) -> None:
    pass


class Interrupts:
    """Tells a second Ctrl-C from the first, which wrappers such as `timeout` deliver twice."""

    def __init__(self) -> None:
        self._first_at: float | None = None

    def is_second(self) -> bool:
        """Call it once for each SIGINT."""
        if self._first_at is None:
            self._first_at = time.monotonic()
        return time.monotonic() - self._first_at > _ECHO_SECONDS
