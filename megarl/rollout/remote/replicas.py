"""Supervises the replicas from trainer rank 0: starts their loads of weights, and restarts them."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from megarl.cluster import mailbox
from megarl.cluster.clock import awake_time
from megarl.cluster.pulse import Pulse
from megarl.cluster.ray_servers import LostError, Servers
from megarl.errors import InputError, RunError
from megarl.monitor.console import say, warn
from megarl.monitor.pace import Pace
from megarl.reshard.expert_plan import ExpertPlan
from megarl.rollout.fleet import Roster
from megarl.rollout.remote.link import Address
from megarl.rollout.remote.messages import Load, Report, Setup, stall_seconds
from megarl.rollout.remote.site import Site

MAX_DEATHS = 3  # of one replica in a row, with no sample finished in between
PLACEMENT_SECONDS = 300  # for Ray to start a replica's actors, on another node if need be
_JOIN_SECONDS = 5  # for a supervising thread to end


@dataclass
class _Replica:
    """A replica's processes, from their start to their death. A restart makes a new one."""

    name: str  # its index, and the number of restarts before it
    servers: Servers
    last_progress: float = field(default_factory=awake_time)
    up: bool = False  # its engine has started
    loading: bool = False  # meanwhile its `Sender` enforces the time limit
    version: int | None = None  # None until it has weights
    failure: str = ""  # that its `Sender` saw
    address: mailbox.Address | None = None
    unfinished: int = 0  # samples, at its last report

    @property
    def is_live(self) -> bool:
        """Whether it takes requests."""
        return self.up and self.version is not None


class Replicas:
    """All split replicas, each with a thread that listens to it and restarts it.

    Any thread may call its methods. `on_death` gets the name of each replica that is lost.
    """

    def __init__(
        self, site: Site, setup: Setup, pulse: Pulse, on_death: Callable[[str], None]
    ) -> None:
        self._site = site
        self._setup = setup
        self._pulse = pulse
        self._on_death = on_death
        self._count = site.settings.gpus // site.settings.tp

        self._lock = threading.Condition()  # guards all below
        self._replicas: dict[int, _Replica] = {}
        self._paces: dict[int, Pace] = {}  # the newest of each replica
        self._deaths = [0] * self._count  # in a row
        self._error: Exception | None = None  # that ends the run
        self._started = False  # all replicas have been up at once
        self._closed = False
        self._threads = [
            threading.Thread(target=self._supervise, args=(index,), name="replica", daemon=True)
            for index in range(self._count)
        ]
        for thread in self._threads:
            thread.start()

    def roster(self) -> Roster:
        """The replicas that take requests. It raises the error that ends the run, if any."""
        with self._lock:
            if self._error:
                raise self._error
            replicas = [self._replicas.get(index) for index in range(self._count)]
            return [each.address if each and each.is_live else None for each in replicas]

    def take_paces(self) -> list[Pace]:
        with self._lock:
            paces = [pace._replace(replica=index) for index, pace in self._paces.items()]
            self._paces = {}
            return paces

    def wants_weights(self) -> bool:
        """Whether a replica is up and has no weights yet."""
        with self._lock:
            replicas = self._replicas.values()
            return any(replica.up and replica.version is None for replica in replicas)

    def begin_load(
        self, store: tuple[str, int], version: int, experts: ExpertPlan | None
    ) -> dict[int, Address]:
        """Tells the replicas that lack this version to take it, and returns their addresses.

        The first call waits until all replicas are up.
        """
        with self._lock:
            self._wait_for_first_start()
            addresses = {}
            for index, replica in self._replicas.items():
                if replica.up and replica.version != version:
                    addresses[index] = Address(*store, replica.name, 1 + self._site.settings.tp)
                    replica.loading = True
                    replica.servers.send(Load(addresses[index], version, experts))
            return addresses

    def end_load(self, version: int, failures: Mapping[str, str]) -> None:
        """Records the outcome of a load. `failures` has the cause for each replica that failed."""
        with self._lock:
            for index, replica in self._replicas.items():
                if not replica.loading:
                    continue
                replica.last_progress = awake_time()
                replica.loading = False
                if replica.name in failures:
                    replica.failure = failures[replica.name]
                    replica.up = False
                    continue
                if replica.version is None and self._deaths[index]:
                    say(f"replica {index} is back, with the weights of step {version}")
                replica.version = version

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for replica in self._replicas.values():
                replica.servers.kill()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _wait_for_first_start(self) -> None:
        """Returns once all replicas have come up. Call it with the lock held."""
        while not self._started and not self._error:
            if sum(replica.up for replica in self._replicas.values()) == self._count:
                self._started = True
            else:
                self._lock.wait()
        if self._error:
            raise self._error

    def _supervise(self, index: int) -> None:
        """A replica's thread: starts it, and starts it again whenever it is lost."""
        try:
            for restarts in itertools.count():
                with self._lock:
                    if self._closed or self._error:
                        return
                    servers = Servers(self._site.placement, index, self._site.settings.tp)
                    replica = _Replica(f"{index}.{restarts}", servers)
                    self._replicas[index] = replica
                try:
                    self._start(replica)
                    self._listen(index, replica)
                except LostError as cause:
                    self._handle_failure(index, replica, str(cause).strip())
        except Exception as error:
            with self._lock:
                if not self._error:
                    self._error = error
                self._lock.notify_all()

    def _start(self, replica: _Replica) -> None:
        while not replica.servers.is_placed():
            self._check_progress(replica, PLACEMENT_SECONDS, "Ray found no place for it")
        self._site.start(replica.servers, replica.name, self._setup)

    def _listen(self, index: int, replica: _Replica) -> None:
        """Handles a replica's reports until it is lost, which raises `LostError`."""
        config = self._setup.config
        while True:
            for report in replica.servers.receive():
                self._handle_report(index, replica, report)
            if replica.failure:
                raise LostError(replica.failure)
            if not replica.up:
                self._check_progress(replica, 60 * config.run.start_minutes, "it didn't come up")
            elif not replica.loading:
                self._check_progress(replica, stall_seconds(config), "it generated nothing")

    def _check_progress(self, replica: _Replica, limit_seconds: float, complaint: str) -> None:
        """Gives a replica up if it has been silent for too long, or if the run is over."""
        with self._lock:
            if awake_time() - replica.last_progress > limit_seconds or self._closed:
                raise LostError(replica.failure or f"{complaint} in {limit_seconds:g} s")
            if not replica.up and not any(each.is_live for each in self._replicas.values()):
                self._pulse.tick()  # work waits for this start, which has a limit of its own

    def _handle_report(self, index: int, replica: _Replica, report: Report) -> None:
        if isinstance(report.error, InputError):
            raise report.error
        if report.error and not self._started:
            raise RunError(f"replica {index} failed to start: {report.error}")
        if report.error:
            raise LostError(report.error)
        if report.warning:
            warn(f"replica {index}: {report.warning}")
        with self._lock:
            if report.pace:
                self._paces[index] = report.pace
            replica.up = not replica.failure
            replica.last_progress = awake_time()
            replica.address = report.address or replica.address
            replica.unfinished = report.unfinished
            if report.finished:
                self._deaths[index] = 0
            if report.address or report.finished or report.unfinished:
                self._pulse.tick()
            self._lock.notify_all()

    def _handle_failure(self, index: int, replica: _Replica, cause: str) -> None:
        """Kills what is left of a lost replica, whose requests their ranks then send elsewhere."""
        with self._lock:
            if self._closed:
                return
            del self._replicas[index]
            self._on_death(replica.name)
            replica.servers.kill()
            self._deaths[index] += 1
            if self._deaths[index] == MAX_DEATHS:
                raise RunError(
                    f"replica {index} died {MAX_DEATHS} times in a row without finishing a "
                    f"sample. The last time, {cause}"
                )
            warn(
                f"replica {index} starts again, and so do its {replica.unfinished} unfinished "
                f"sample(s): {cause}"
            )
            self._pulse.tick()
