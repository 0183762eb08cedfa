"""Time for deadlines. A job that is suspended as a whole must not find them past as it wakes."""

import threading
import time

LONGEST_GAP = 2.0  # seconds


class _AwakeClock:
    """The sum of the gaps between its readings, each up to `LONGEST_GAP`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = time.monotonic()
        self._total = 0.0

    def read(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._total += min(now - self._read_at, LONGEST_GAP)
            self._read_at = now
            return self._total


_CLOCK = _AwakeClock()


def awake_time() -> float:
    """A clock like `time.monotonic`, without the time that this process was suspended.

    For loops that poll: a long gap between two calls, by any threads, is taken for a suspension.
    """
    return _CLOCK.read()
