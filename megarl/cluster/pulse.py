"""Where each rank is, and what to say of those that have stopped."""

import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_SHOWN_FRAMES = 12
_SHOWN_STACKS = 4
_SIGNS_OF_WAITING = ("torch/distributed/", ".wait(", "synchronize(")


@dataclass
class Pulse:
    """This rank's phase, and a count that grows whenever it makes progress.

    Any thread may touch it without a lock, since a lost tick does no harm.
    """

    where: str = "start-up"
    ticks: int = 0
    starting: bool = True

    def tick(self) -> None:
        self.ticks += 1

    def enter(self, where: str) -> None:
        self.where = where
        self.tick()


class Heartbeat(NamedTuple):
    """A rank's sign of life, with what it was doing."""

    number: int
    host: str
    where: str
    stack: list[str]  # of the main thread

    @classmethod
    def take(cls, number: int, pulse: Pulse) -> "Heartbeat":
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = traceback.format_stack(frame, _SHOWN_FRAMES) if frame else []
        return cls(number, socket.gethostname(), pulse.where, stack)

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for other ranks, as far as its stack tells."""
        innermost = self.stack[-1] if self.stack else ""
        return any(sign in innermost for sign in _SIGNS_OF_WAITING)


def describe_lost_rank(rank: int, beat: Heartbeat) -> str:
    return (
        f"rank {rank} on {beat.host} is dead or frozen. It was last seen in {beat.where}:\n"
        + "".join(beat.stack)
    )


def describe_stall(beats: Mapping[int, Heartbeat], minutes: float, setting: str) -> str:
    """Says where the ranks are. Those with the same stack go together, and the odd ones first."""
    ranks_by_stack = defaultdict(list)
    for rank, beat in beats.items():
        ranks_by_stack[beat.where, *beat.stack].append(rank)

    def suspects_first(ranks: list[int]) -> tuple[bool, int]:
        return beats[ranks[0]].is_waiting, len(ranks)

    text = f"no rank has made progress for {minutes:g} minutes (run.{setting})."
    for rank, *others in sorted(ranks_by_stack.values(), key=suspects_first)[:_SHOWN_STACKS]:
        beat = beats[rank]
        more = f" (and {len(others)} more)" if others else ""
        verb = "waits" if beat.is_waiting else "is stuck"
        text += f"\nrank {rank} on {beat.host}{more} {verb} in {beat.where}:\n"
        text += "".join(beat.stack)
    return text
