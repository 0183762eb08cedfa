"""How long a replica computes by itself, and on how much work, for finding stragglers."""

import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

_COUNTS = 4
_SHOWN_NAMES = 4


class Pace(NamedTuple):
    """A stretch of one replica's work, as one of its ranks has timed it."""

    kind: Literal["trainer", "engine"]
    replica: int
    host: str
    seconds: float
    work: tuple[float, ...]  # counts, of which the time should be a weighted sum
    rank: int | None = None  # None: an engine on GPUs of its own


class WorkClock:
    """Adds up work and its time. On a GPU that is the card's time, for which nothing waits."""

    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_initialized()
        self._seconds = 0.0
        self._work = np.zeros(_COUNTS)
        self._events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def count(self, calls: int = 0, read: int = 0, scored: int = 0, attended: int = 0) -> None:
        """Adds calls of the model, tokens that it reads and scores, and pairs in attention."""
        self._work += (calls, read, scored, attended)

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self._on_gpu:
            self._read_events()
            first = _record_event()
            yield
            self._events.append((first, _record_event()))
        else:
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start

    def take(self, kind: Literal["trainer", "engine"], replica: int, rank: int | None) -> Pace:
        """What it has added up since the last call."""
        self._read_events()
        work = tuple(self._work.tolist())
        pace = Pace(kind, replica, socket.gethostname(), self._seconds, work, rank)
        self._seconds = 0.0
        self._work[:] = 0
        return pace

    def _read_events(self) -> None:
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._seconds += first.elapsed_time(last) / 1000


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def pace_lines(paces: Iterable[Pace]) -> dict[str, Any]:
    """For timeline.jsonl: by kind and name, each replica's seconds and then its work.

    A replica's ranks wait for each other, so the longest time stands for all.
    """
    by_replica = defaultdict[tuple[str, int], list[Pace]](list)
    for pace in paces:
        by_replica[pace.kind, pace.replica].append(pace)
    lines = defaultdict[str, dict[str, list[float]]](dict)
    for (kind, _), own in by_replica.items():
        longest = max(own, key=lambda pace: pace.seconds)
        lines[kind][_name(own)] = [round(longest.seconds, 4), *map(round, longest.work)]
    return {kind: replicas for kind, replicas in lines.items() if len(replicas) > 1}


def _name(paces: list[Pace]) -> str:
    name = f"{paces[0].kind} replica {paces[0].replica}"
    hosts = _listed(sorted({pace.host for pace in paces}))
    ranks = [str(pace.rank) for pace in paces if pace.rank is not None]
    if not ranks:
        return f"{name} on {hosts}"
    return f"{name} ({'ranks' if len(ranks) > 1 else 'rank'} {_listed(ranks)} on {hosts})"


def _listed(names: list[str]) -> str:
    if len(names) > _SHOWN_NAMES:
        names = [*names[:2], "...", names[-1]]
    return ", ".join(names)
