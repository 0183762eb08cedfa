"""How long a replica computes by itself, and on how much work, for finding stragglers."""

import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from megarl.cluster.world import World

_COUNTS = 4
_SHOWN_NAMES = 4
_NUMBERS = np.dtype([("seconds", float), ("work", float, (_COUNTS,))])


class Pace(NamedTuple):
    """A stretch of one replica's work, as one of its ranks has timed it."""

    kind: Literal["trainer", "engine"]
    replica: int
    host: str
    seconds: float
    work: tuple[float, ...]  # counts, of which the time should be a weighted sum
    rank: int | None = None  # None: an engine on GPUs of its own
    idle_seconds: float = 0.0  # that an engine had no call, while episodes were under way


class WorkClock:
    """Adds up work and its time. On a GPU that is the card's time, for which nothing waits."""

    def __init__(self) -> None:
        self.idle_seconds = 0.0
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
        pace = Pace(
            kind, replica, socket.gethostname(), self._seconds, work, rank, self.idle_seconds
        )
        self.idle_seconds = 0.0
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


class PaceLines:
    """Brings all ranks' paces to rank 0. Names travel only when they change."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._own_labels: list[Pace] | None = None
        self._replica_of = np.empty(0, np.intp)  # of each pace, as a place in `_names`
        self._names: list[tuple[str, str]] = []  # each replica's kind and name

    def gather(self, own: Sequence[Pace]) -> dict[str, Any]:
        """For timeline.jsonl: by kind and name, each replica's seconds and then its work.

        A replica's ranks wait for each other, so the longest time stands for all. All ranks call
        it, and only rank 0 gets lines.
        """
        labels = [pace._replace(seconds=0.0, work=(), idle_seconds=0.0) for pace in own]
        if self._world.stack(np.array(labels != self._own_labels)).any():
            self._own_labels = labels
            self._learn_names(list(chain.from_iterable(self._world.gather_to_first(labels))))
        rows = self._world.join(np.array([(pace.seconds, pace.work) for pace in own], _NUMBERS))
        if not self._names:
            return {}
        order = np.lexsort((-rows["seconds"], self._replica_of))
        longest = rows[order[np.diff(self._replica_of[order], prepend=-1) > 0]]
        seconds = longest["seconds"].round(4).tolist()
        work = longest["work"].round().astype(int).tolist()
        lines = defaultdict[str, dict[str, list[float]]](dict)
        for (kind, name), own_seconds, own_work in zip(self._names, seconds, work, strict=True):
            lines[kind][name] = [own_seconds, *own_work]
        return {kind: replicas for kind, replicas in lines.items() if len(replicas) > 1}

    def _learn_names(self, paces: list[Pace]) -> None:
        by_replica = defaultdict[tuple[str, int], list[Pace]](list)
        for pace in paces:
            by_replica[pace.kind, pace.replica].append(pace)
        places = {replica: place for place, replica in enumerate(by_replica)}
        self._replica_of = np.array([places[pace.kind, pace.replica] for pace in paces], np.intp)
        self._names = [(kind, _name(own)) for (kind, _), own in by_replica.items()]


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
