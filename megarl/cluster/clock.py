"""Time for deadlines. A job that is suspended as a whole must not find them past as it wakes."""

import time

LONGEST_LAP = 2.0  # seconds


class AwakeClock:
    """A clock for a loop that reads it often. A long gap was a suspension, and hardly counts."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._total = 0.0

    def lap(self) -> float:
        """The seconds since the last reading."""
        now = time.monotonic()
        seconds = min(now - self._read_at, LONGEST_LAP)
        self._read_at = now
        self._total += seconds
        return seconds

    def elapsed(self) -> float:
        """The seconds since the clock was made."""
        self.lap()
        return self._total
