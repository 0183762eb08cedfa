"""Where each rank is, and what to say of those that have stopped."""

import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_FRAMES, _STACKS = 12, 4  # that a message shows
_WAITS = ("torch/distributed/", ".wait()", "synchronize(")


@dataclass
class Pulse:
    """Any thread may touch it. A lost tick does no harm."""

    where: str = "start-up"
    ticks: int = 0
    starting: bool = True

    def tick(self) -> None:
        self.ticks += 1

    def enter(self, where: str) -> None:
        self.where = where
        self.tick()


class Beat(NamedTuple):
    number: int
    host: str
    where: str
    stack: list[str]  # of the main thread

    @classmethod
    def take(cls, number: int, pulse: Pulse) -> "Beat":
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = traceback.format_stack(frame, _FRAMES) if frame else []
        return cls(number, socket.gethostname(), pulse.where, stack)

    @property
    def waits(self) -> bool:
        """For other ranks, as far as its stack tells."""
        return any(sign in frame for frame in self.stack[-1:] for sign in _WAITS)


def gone(rank: int, beat: Beat) -> str:
    return (
        f"rank {rank} on {beat.host} is dead or frozen. It was last seen in {beat.where}:\n"
        + "".join(beat.stack)
    )


def stalled(beats: Mapping[int, Beat], minutes: float, setting: str) -> str:
    """Ranks with the same stack go together. The odd ones out come first."""
    alike = defaultdict(list)
    for rank, beat in beats.items():
        alike[beat.where, *beat.stack].append(rank)
    text = f"no rank has made progress for {minutes:g} minutes (run.{setting})."
    for ranks in sorted(alike.values(), key=lambda r: (beats[r[0]].waits, len(r)))[:_STACKS]:
        beat, more = beats[ranks[0]], f" (and {len(ranks) - 1} more)" * (len(ranks) > 1)
        verb = "waits" if beat.waits else "is stuck"
        text += f"\nrank {ranks[0]} on {beat.host}{more} {verb} in {beat.where}:\n"
        text += "".join(beat.stack)
    return text
