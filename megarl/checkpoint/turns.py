"""Saving the last finished step from any thread, while the ranks are anywhere in the next.

The trained state changes in turns, one for each step. It stands still from the end of a step's
updates until the next step's first, and a save that begins in between holds that step.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from megarl.checkpoint.saver import Saved, Saver
from megarl.checkpoint.state import State
from megarl.cluster.status import report
from megarl.cluster.watch import Watch
from megarl.errors import RunError
from megarl.monitor.monitor import Monitor
from megarl.training.role import Role

# After a fault, how long a rank has to end a turn that another rank has ended.
_STRAGGLER_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """A finished step, as a save would record it. The tensors are the live ones."""

    step: int
    roles: Mapping[str, Role]
    state: State
    score: float | None = None


class Turns:
    """The turns of the trained state on this rank, and the saves of them."""

    def __init__(self, saver: Saver, watch: Watch, monitor: Monitor, rank: int) -> None:
        self._saver = saver
        self._watch = watch
        self._monitor = monitor
        self._rank = rank
        self.changing = False  # this rank has begun a turn, and not ended it
        self._lock = threading.Condition()  # guards all below
        self.ended = 0
        self._snapshot = Snapshot(0, {}, {})
        self._saved_turn = 0
        self._retried_turn = 0
        self._saves_started = 0
        self._saves_ended: list[Saved] = []
        self.last_save_time = time.monotonic()

    def begin(self) -> None:
        """Call it before any change to the trained state. It blocks if the run is stopping."""
        self._watch.gate.enter(self.ended + 1)
        self.changing = True
        if len(self.saves()) < self._saves_started:
            with self._monitor.timed("save_checkpoint"):
                self._saver.settle()

    def end(self, snapshot: Snapshot) -> None:
        """Call it after a step's updates. From now on, a save holds this snapshot."""
        self._watch.gate.enter(self.ended + 1)  # for a step that has changed no tensor
        with self._lock:
            self.ended += 1
            self.changing = False
            self._snapshot = snapshot
            self._lock.notify_all()

    def amend(self, state: State, score: float | None) -> None:
        """Adds what validation has found to the last snapshot."""
        with self._lock:
            self._snapshot = replace(self._snapshot, state=state, score=score)

    def close(self) -> None:
        """Ends the last turn of the run. A signal that comes later saves nothing more."""
        self._watch.gate.enter(self.ended + 1)

    def wait_for(self, turn: int) -> None:
        """Lets the main thread end a turn that some rank has begun."""
        with self._lock:
            while self.ended < turn and not self._watch.failed.is_set():
                self._lock.wait(1)
            if not self._lock.wait_for(lambda: self.ended >= turn, _STRAGGLER_SECONDS):
                raise RunError("nothing new is saved, since a step's updates were half done.")

    def start_save(self) -> None:
        """Begins to save the last turn, unless another thread has. So all ranks save alike."""
        with self._lock:
            if self.ended > self._saved_turn:
                snapshot = self._snapshot
                self._saver.start(snapshot.step, snapshot.roles, snapshot.state, snapshot.score)
                self._saved_turn = self.ended
                self._saves_started += 1
                self.last_save_time = time.monotonic()

    def retry_save(self) -> None:
        """Begins the last turn's failed save again, unless another thread has."""
        with self._lock:
            if self.ended > self._retried_turn:
                self._retried_turn = self.ended
                self._saved_turn = 0
                self.start_save()

    def finish_saves(self) -> list[Saved]:
        """Waits for the save in progress, and returns all that have ended."""
        self._saver.finish()
        return self.saves()

    def saves(self) -> list[Saved]:
        """All saves that have ended, well or not."""
        with self._lock:
            for saved in self._saver.take():
                self._saves_ended.append(saved)
                if not saved.error and self._rank == 0:
                    report(f"saved {saved.step}")
            return list(self._saves_ended)
