"""Waiting for another process, but never for ever."""

import os
import socket
import struct
import time
from multiprocessing.connection import Connection

IMPORT_SECONDS = 600.0  # for an interpreter to start, or a user's file to load
GRACE_SECONDS = 15.0  # for what should take no time at all
_LONGEST_GAP_SECONDS = 1.0


class Stopwatch:
    """Time that passed while we ran, so that a suspended job times nothing out when it wakes.

    Read it several times a second: it takes a longer gap for a suspension.
    """

    def __init__(self, longest_gap: float = _LONGEST_GAP_SECONDS) -> None:
        self._longest_gap = longest_gap
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_reading, self._longest_gap)
        self._last_reading = now
        return self._seconds


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end and theirs. Ours raises BlockingIOError if they halt in the middle of a message."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever default a library has set
    theirs.setblocking(True)
    timeval = struct.pack("ll", int(GRACE_SECONDS), 0)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    return ours, theirs


def connection(end: socket.socket) -> Connection:
    """Carries objects over a socket. The two are closed separately."""
    return Connection(os.dup(end.fileno()))
