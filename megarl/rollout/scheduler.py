"""Takes groups through the engines and the rewards, in rounds.

A rank handles only its own groups' samples. Of the others it learns a few numbers for each replica
in a round, and for each group once.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from megarl.cluster.world import World
from megarl.config.schema import Rollout
from megarl.data.summaries import Rows
from megarl.monitor.flow import Flow
from megarl.monitor.monitor import Monitor
from megarl.rollout.fleet import Fleet
from megarl.rollout.ledger import COUNTS, PART, Ledger, Progress
from megarl.rollout.own_groups import OwnGroups
from megarl.rollout.placement import GroupQueue, replica_room

T = TypeVar("T")
# What each rank says in every round. The last two are the lengths of what follows.
HEADER = np.dtype([("counts", COUNTS), ("parts", np.int32), ("problems", np.int32)])


class Feed(Protocol):
    """A source of groups that start ahead of their step, called under the scheduler's lock."""

    @property
    def ready(self) -> int:
        """The number of scored groups that wait for the trainer."""

    def admit(self, running: int) -> Rows:
        """The groups that start now, given the number of samples yet to be generated."""

    def finish(self, groups: Rows) -> list[int]:
        """Is told of all groups once they are scored. Returns those that no step will want."""


class Parts(NamedTuple):
    """What a scheduler works with."""

    settings: Rollout
    world: World
    monitor: Monitor
    own: OwnGroups
    ledger: Ledger
    feed: Feed


class Scheduler(ABC):
    """Queues groups, gives them to the replicas, and keeps the ledger of their progress.

    `lock` guards the ledger and the feed against the thread that serves a remote fleet.
    """

    def __init__(self, parts: Parts, fleet: Fleet, pools: int) -> None:
        """`pools` counts the ranks that score."""
        _, self._world, self._monitor, self._own, self._ledger, self._feed = parts
        self._replicas = fleet.replicas
        self._reward_workers = pools * self._own.grader.pool.size
        self._room = replica_room(parts.settings, fleet.replicas)
        whole = fleet.remote or self._own.grader.needs_groups
        self._queue = GroupQueue(fleet.replicas, self._room, whole)

        self.lock = threading.Condition()
        # Totals over all ranks. The first four are as `Flow` describes them.
        self._running = 0
        self._unscored = 0
        self._tokens = 0
        self._reward_seconds = 0.0
        self._generated = 0
        self._validated = 0  # of those
        self._unfinished = {False: 0, True: 0}  # groups, by whether they are a validation's

    def add(self, groups: Rows) -> None:
        """Queues groups, which start once a replica has room."""
        if not len(groups):
            return
        with self.lock:
            self._ledger.add(groups)
            self._queue.add(groups)
            self._running += int(groups["size"].sum())
            self._count_unfinished(groups, 1)

    def generated(self, of_validation: bool) -> int:
        """The responses so far for validation, or else for training."""
        return self._validated if of_validation else self._generated - self._validated

    def is_done(self, of_validation: bool) -> bool:
        """Whether all groups for validation, or else for training, are scored."""
        return not self._unfinished[of_validation]

    def only_scoring(self) -> bool:
        """Whether generation has ended and only rewards are outstanding.

        It admits new groups first, so that no token is generated after a yes. Call it from the
        `condition` of `wait_for`.
        """
        self._admit()
        return self._unscored > 0 and self._running == 0

    @abstractmethod
    def wait_for(self, condition: Callable[[], T | None]) -> T:
        """Waits until `condition` returns something other than None, which all ranks then get.

        `condition` never runs while a round changes the ledger.
        """

    @abstractmethod
    def ask(self, question: Callable[[], T]) -> T:
        """Runs `question` wherever the ledger is kept. All ranks call it, and get its answer."""

    @abstractmethod
    def close(self) -> None:
        """Ends the rounds."""

    def _admit(self) -> None:
        self.add(self._feed.admit(self._running))

    def _record(self, progress: Progress) -> list[int]:
        """Adds a round to the ledger and the totals. Returns the groups that no step will want."""
        counts = progress.counts
        generated = int(counts["generated"].sum())
        self._queue.finish(counts["replica"], counts["generated"])
        self._running -= generated
        self._unscored += generated - int(counts["scored"].sum())
        self._tokens += int(counts["tokens"].sum())
        self._reward_seconds += float(counts["reward_seconds"].sum())
        self._generated += generated
        self._validated += int(counts["validated"].sum())

        finished = self._ledger.record(progress)
        if not len(finished):
            return []
        self._count_unfinished(finished, -1)
        return self._feed.finish(finished)

    def _count_unfinished(self, groups: Rows, sign: int) -> None:
        of_validation = int(np.count_nonzero(groups["id"] < 0))
        self._unfinished[True] += sign * of_validation
        self._unfinished[False] += sign * (len(groups) - of_validation)

    def _report_flow(self) -> None:
        flow = Flow(
            running=self._running,
            unscored=self._unscored,
            ready=self._feed.ready,
            tokens=self._tokens,
            reward_seconds=self._reward_seconds,
            replicas=self._replicas,
            reward_workers=self._reward_workers,
        )
        self._monitor.flow(flow)


class LockstepScheduler(Scheduler):
    """For colocated engines, which work only while the ranks wait for them.

    Every rank runs each round and keeps the ledger, so all make the same decisions.
    """

    def __init__(self, parts: Parts, fleet: Fleet) -> None:
        super().__init__(parts, fleet, pools=fleet.replicas)
        self._replica = parts.world.rank // parts.settings.tp
        self._is_synchronous = not parts.settings.max_staleness
        self._unshared = np.empty(0, PART)  # of this rank's groups

    def wait_for(self, condition: Callable[[], T | None]) -> T:
        while True:
            result = condition()
            if result is not None:
                self._report_flow()
                return result
            self._run_round()

    def ask(self, question: Callable[[], T]) -> T:
        with self.lock:
            return question()

    def close(self) -> None:
        """No round runs by itself."""

    def _run_round(self) -> None:
        with self.lock:
            self._admit()
            assignments = self._queue.place()
        if len(assignments):
            self._own.start(assignments.compress(assignments["replica"] == self._replica))
            self._report_flow()
        progress = self._share(self._own.advance(is_idle=not self._running))
        with self.lock:
            self._own.discard(self._record(progress))
            self._report_flow()

    def _share(self, own: Progress) -> Progress:
        """The progress of all ranks. Each has one replica, and so one row of counts at most."""
        header = np.zeros(1, HEADER)
        header["counts"][: len(own.counts)] = own.counts
        if len(own.parts):
            self._unshared = np.concatenate([self._unshared, own.parts])
        header["parts"] = len(self._unshared)
        header["problems"] = len(own.problems)
        headers = self._world.stack(header)[:, 0]
        parts = own.parts[:0]
        # A synchronous step waits for all its groups, so they may as well come at once.
        is_last = headers["counts"]["scored"].sum() == self._running + self._unscored
        if is_last or not self._is_synchronous:
            parts = self._world.join(self._unshared, headers["parts"])
            self._unshared = own.parts[:0]
        problems = []
        if headers["problems"].any():
            problems = list(chain.from_iterable(self._world.gather(own.problems)))
        return Progress(headers["counts"], parts, problems)
