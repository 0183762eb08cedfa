"""The rounds of a split run, which a thread of every rank runs all the time.

Rank 0 alone keeps the ledger and decides. Each group has a home, the rank with its id modulo the
number of ranks, which sends its prompt to a replica, and gets, scores and holds its samples.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from megarl.cluster.mailbox import open_mailbox
from megarl.data.summaries import Rows
from megarl.rollout.fleet import RemoteFleet, Roster
from megarl.rollout.ledger import Progress
from megarl.rollout.remote.site import trainer_host
from megarl.rollout.scheduler import Parts, Scheduler

T = TypeVar("T")
POLL_SECONDS = 1.0  # between a waiting trainer's checks for a replica that needs weights


class _Start(NamedTuple):
    """Rank 0's message that starts some of a rank's groups."""

    assignments: Rows
    together: list[int]  # as for `OwnGroups.start`


class _Discard(NamedTuple):
    """Rank 0's message that no step will want some of a rank's groups."""

    ids: list[int]


class _Follow(NamedTuple):
    """Rank 0's message that replicas have come or gone."""

    roster: Roster


class ThreadScheduler(Scheduler):
    """A `Scheduler` for a remote fleet. Only counts pass between rank 0 and the others."""

    def __init__(self, parts: Parts, fleet: RemoteFleet, sync: Callable[[], None]) -> None:
        """`sync` sends the weights again, on the main thread, to a replica that has restarted."""
        super().__init__(parts, fleet, pools=parts.world.size)
        self._fleet = fleet
        self._sync = sync
        settings = parts.settings
        self._repeats = not (settings.max_staleness or settings.has_episodes or self._room)
        self._mailbox = open_mailbox(parts.world, trainer_host())
        self._addresses = parts.world.gather(self._mailbox.address)
        self._roster: Roster = []  # as the ranks have been told

        self._error: BaseException | None = None  # that ended the thread
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="scheduler", daemon=True)
        self._thread.start()

    def add(self, groups: Rows) -> None:
        """Only rank 0's groups count."""
        if self._world.rank == 0:
            super().add(groups)

    def wait_for(self, condition: Callable[[], T | None]) -> T:
        """Rank 0 checks the condition. Meanwhile all ranks send weights to restarted replicas."""
        while True:
            result = None
            wants_weights = False
            if self._world.rank == 0:
                result = self._check_or_sleep(condition)
                wants_weights = result is None and self._fleet.wants_weights()
            if self._error:
                raise self._error
            result, wants_weights = self._world.broadcast((result, wants_weights))
            if result is not None:
                return result
            if wants_weights:
                self._sync()

    def ask(self, question: Callable[[], T]) -> T:
        def answer() -> T:
            with self.lock:
                return question()

        return self._world.from_first(answer)

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        self._mailbox.close()

    def _check_or_sleep(self, condition: Callable[[], T | None]) -> T | None:
        """Returns the condition's result. If that is None, it first waits for some progress."""
        with self.lock:
            result = condition()
            if result is None and not self._error:
                self.lock.wait(POLL_SECONDS)
        return result

    def _serve(self) -> None:
        """Runs rounds until `close`, and leaves any error for the main thread to raise."""
        try:
            while not self._closed:
                self._run_round()
        except BaseException as error:
            with self.lock:
                self._error = error
                self.lock.notify_all()

    def _run_round(self) -> None:
        if self._world.rank == 0:
            self._start_groups()
        reports = []
        for message in self._mailbox.receive():
            match message:
                case _Follow():
                    self._fleet.follow(message.roster)
                case _Start():
                    self._own.start(*message)
                case _Discard():
                    self._own.discard(message.ids)
                case Progress():
                    reports.append(message)
        if reports:
            self._take_reports(reports)
        progress = self._own.advance(is_idle=True)
        if len(progress.counts):
            self._mailbox.send(self._addresses[0], progress)

    def _start_groups(self) -> None:
        """Tells each rank which of its groups start now, and where."""
        roster = self._fleet.roster()
        if roster != self._roster:
            self._roster = roster
            for address in self._addresses:
                self._mailbox.send(address, _Follow(roster))
        with self.lock:
            self._admit()
            assignments = self._queue.place(np.array([each is not None for each in roster]))
            self._report_flow()
        if not len(assignments):
            return
        together = []
        if self._repeats:
            totals = np.bincount(assignments["replica"], assignments["size"])
            together = totals.astype(int).tolist()
        for rank, places in self._homes(assignments["id"]):
            self._mailbox.send(self._addresses[rank], _Start(assignments[places], together))

    def _take_reports(self, reports: list[Progress]) -> None:
        progress = Progress(
            np.concatenate([report.counts for report in reports]),
            np.concatenate([report.parts for report in reports]),
            [problem for report in reports for problem in report.problems],
        )
        with self.lock:
            unwanted = np.array(self._record(progress), np.int64)
            self._report_flow()
            self.lock.notify_all()
        for rank, places in self._homes(unwanted):
            self._mailbox.send(self._addresses[rank], _Discard(unwanted[places].tolist()))

    def _homes(self, ids: Rows) -> list[tuple[int, Rows]]:
        """Each rank that is the home of some of these groups, with their places."""
        homes = ids % self._world.size
        order = homes.argsort(kind="stable")
        ranks, starts = np.unique(homes[order], return_index=True)
        return list(zip(ranks.tolist(), np.split(order, starts)[1:], strict=True))
