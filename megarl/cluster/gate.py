"""Agrees on the state at which a run stops, while the ranks are anywhere in a step.

The trained state changes in turns. One key holds the last turn that any rank has begun, and the
reason to stop, if any. Both go in by compare-and-set, so a turn is taken by all ranks or by none.
"""

import threading

import torch.distributed as dist

ERROR = -1  # a reason to stop is one of these, or a signal's number
STALL = -2
_KEY = "gate"


class Gate:
    """The ranks pass it before each change of the trained state, until one of them closes it."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        store.compare_set(_KEY, "", "0 0")

    def read(self) -> tuple[int, int]:
        """The last turn begun, and the reason to stop or 0."""
        turn, reason = map(int, self._store.get(_KEY).split())
        return turn, reason

    def enter(self, turn: int) -> None:
        """Begins a turn. If the run stops before it, this blocks while another thread saves."""
        while True:
            begun, reason = self.read()
            if begun >= turn:
                return
            if reason:
                threading.Event().wait()
            self._store.compare_set(_KEY, f"{begun} 0", f"{turn} 0")

    def close(self, reason: int) -> None:
        """Lets no further turn begin. Of several reasons, the first stays."""
        while True:
            begun, earlier = self.read()
            if earlier:
                return
            self._store.compare_set(_KEY, f"{begun} 0", f"{begun} {reason}")
