"""Agrees on the state at which a signal stops the run, while the ranks are anywhere in a step.

The trained state changes in turns. One key holds the last turn that any rank has begun, and the
signal if there was one. Both go in by compare-and-set, so a turn is taken by all ranks or by none.
"""

import threading

import torch.distributed as dist

_KEY = "gate"


class Gate:
    def __init__(self, store: dist.Store) -> None:
        self._store = store
        store.compare_set(_KEY, "", "0 0")

    def read(self) -> tuple[int, int]:
        """The last turn begun, and the signal or 0."""
        turn, number = map(int, self._store.get(_KEY).split())
        return turn, number

    def enter(self, turn: int) -> None:
        """Never returns if the run stops before this turn: another thread saves, and exits."""
        while (found := self.read())[0] < turn:
            if found[1]:
                threading.Event().wait()
            self._store.compare_set(_KEY, f"{found[0]} 0", f"{turn} 0")

    def close(self, number: int) -> None:
        while not (found := self.read())[1]:
            self._store.compare_set(_KEY, f"{found[0]} 0", f"{found[0]} {number}")
