"""The queue of unstarted groups, and the choice of a replica for each."""

import math
from bisect import bisect_left

import numpy as np

from megarl.config.schema import Rollout
from megarl.data.summaries import Indices, Mask, Rows
from megarl.memory.workload import ENGINE_SEQUENCES
from megarl.rollout.ledger import GROUP

# The members of a group, from `first` up to `end`, that start on a replica.
ASSIGNMENT = np.dtype(
    [
        ("id", np.int64),
        *((name, np.int32) for name in ("size", "max_tokens", "first", "end", "replica")),
    ]
)
_SPARE = 1.25  # so that a full engine has requests at hand until the next round brings more


def replica_room(settings: Rollout, replicas: int) -> int | None:
    """A replica takes groups while it has fewer unfinished samples than this. None: always."""
    if settings.samples_per_replica:
        return settings.samples_per_replica
    # An episode that waits for a tool takes no room. Split replicas free theirs at times that
    # differ from run to run, and a synchronous run must repeat.
    is_timed = settings.gpus and not settings.max_staleness
    if replicas == 1 or settings.has_episodes or is_timed:
        return None
    return math.ceil(_SPARE * settings.vllm.get("max_num_seqs", ENGINE_SEQUENCES))


class GroupQueue:
    """Holds groups until a replica has room. Its choices follow from counts, never from a clock."""

    def __init__(self, replicas: int, room: int | None, whole: bool) -> None:
        """`room` is as from `replica_room`. With `whole`, it never splits a group."""
        self._room = room
        self._whole = whole
        self._waiting = np.empty(0, GROUP)
        self._loads = np.zeros(replicas, np.intp)  # unfinished samples

    def add(self, groups: Rows) -> None:
        self._waiting = np.concatenate([self._waiting, groups])

    def finish(self, replicas: Indices, counts: Indices) -> None:
        """Records that each of these replicas has finished so many samples."""
        self._loads -= np.bincount(replicas, counts, len(self._loads)).astype(np.intp)

    def place(self, live: Mask | None = None) -> Rows:
        """The `ASSIGNMENT`s that start now, on the `live` replicas or on any."""
        replicas = np.arange(len(self._loads)) if live is None else np.flatnonzero(live)
        found = [np.empty(0, ASSIGNMENT)]
        if not len(self._waiting) or not len(replicas):
            return found[0]
        if self._all_fit_evenly():
            return self._place_evenly()
        while len(self._waiting) and self._has_room(replicas):
            found.append(self._place_whole(replicas))
        return np.concatenate(found)

    def _has_room(self, replicas: Indices) -> bool:
        return self._room is None or bool(self._loads[replicas].min() < self._room)

    def _all_fit_evenly(self) -> bool:
        if self._whole or self._loads.any():
            return False
        return self._room is None or self._waiting["size"].sum() <= self._room * len(self._loads)

    def _place_evenly(self) -> Rows:
        """Gives each replica an equal run of samples, even if that splits a group."""
        groups = self._waiting
        self._waiting = groups[:0]
        count = len(self._loads)
        group_bounds = np.append(0, groups["size"].cumsum())
        replica_bounds = group_bounds[-1] * np.arange(count + 1) // count
        self._loads += np.diff(replica_bounds)

        bounds = np.sort(np.append(group_bounds, replica_bounds))
        is_filled = bounds[1:] > bounds[:-1]
        starts, ends = bounds[:-1][is_filled], bounds[1:][is_filled]
        places = group_bounds.searchsorted(starts, "right") - 1
        assignments = _whole(groups.take(places), replica_bounds.searchsorted(starts, "right") - 1)
        assignments["first"] = starts - group_bounds[places]
        assignments["end"] = ends - group_bounds[places]
        return assignments

    def _place_whole(self, replicas: Indices) -> Rows:
        """Gives the first groups of one size, each in turn, to the replica with the least load."""
        sizes = self._waiting["size"]
        size = int(sizes[0])
        wanted = int(np.argmax(sizes != size)) or len(sizes)
        loads = self._loads[replicas]

        def groups_below(level: int) -> Indices:
            """How many groups each replica takes until it has this load."""
            return np.maximum(level - loads + size - 1, 0) // size

        levels = range(self._room or int(loads.max()) + wanted * size)
        counts = groups_below(bisect_left(levels, wanted, key=lambda at: groups_below(at).sum()))
        takers = np.arange(len(loads)).repeat(counts)
        earlier = np.arange(len(takers)) - (counts.cumsum() - counts).repeat(counts)
        turns = np.argsort(loads[takers] + earlier * size, kind="stable")[:wanted]
        chosen = replicas[takers[turns]]

        self._loads += size * np.bincount(chosen, minlength=len(self._loads))
        groups, self._waiting = np.split(self._waiting, [len(chosen)])
        return _whole(groups, chosen)


def _whole(groups: Rows, replicas: Indices) -> Rows:
    assignments = np.zeros(len(groups), ASSIGNMENT)
    for name in ("id", "size", "max_tokens"):
        assignments[name] = groups[name]
    assignments["end"] = groups["size"]
    assignments["replica"] = replicas
    return assignments
