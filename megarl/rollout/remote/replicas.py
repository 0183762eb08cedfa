"""Supervises the replicas from trainer rank 0: gives them work and weights, and restarts them."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from megarl.cluster.clock import awake_time
from megarl.cluster.pulse import Pulse
from megarl.cluster.ray_servers import LostError, Servers
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.errors import InputError, RunError
from megarl.monitor.console import say, warn
from megarl.monitor.pace import Pace
from megarl.reshard.expert_plan import ExpertPlan
from megarl.rollout.calls import Call
from megarl.rollout.fleet import Group
from megarl.rollout.remote.link import Address
from megarl.rollout.remote.messages import Cancel, Load, Report, Setup, stall_seconds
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
    requests: dict[Key, Request] = field(default_factory=dict)  # unfinished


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
        self._unassigned: list[Group] = []
        self._finished: list[Sample] = []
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

    def submit(self, groups: Sequence[Group]) -> None:
        """Queues groups, which start as soon as a replica has weights."""
        with self._lock:
            self._unassigned += groups
            self._dispatch()

    def cancel(self, keys: Sequence[Key]) -> None:
        """Ends those of the requests that a replica has. `poll` still returns them."""
        with self._lock:
            for replica in self._replicas.values():
                own = [key for key in keys if key in replica.requests]
                if own:
                    replica.servers.send(Cancel(own))

    def poll(self) -> list[Sample]:
        """Returns the samples that have finished since the last call."""
        with self._lock:
            if self._error:
                raise self._error
            finished = self._finished
            self._finished = []
            return finished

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
            self._dispatch()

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

    def _dispatch(self) -> None:
        """Gives each unassigned group to the least loaded replica. Call it with the lock held.

        Groups stay whole, so that their samples share a prompt in the prefix cache. For that cache
        too, the turns of a group's episodes all go to one replica, whatever its load.
        """
        ready = [
            replica
            for _, replica in sorted(self._replicas.items())
            if replica.up and replica.version is not None
        ]
        if not ready:
            return
        new_requests = defaultdict[str, list[Request]](list)
        for group in self._unassigned:
            if isinstance(group[0], Call):
                chosen = ready[group[0].key.group % len(ready)]
            else:
                chosen = min(ready, key=lambda replica: len(replica.requests))
            if not chosen.requests:  # its idle time was no stall
                chosen.last_progress = awake_time()
            chosen.requests |= {request.key: request for request in group}
            new_requests[chosen.name] += group
        self._unassigned = []
        for replica in ready:
            if replica.name in new_requests:
                replica.servers.send(new_requests[replica.name])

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
            elif replica.requests and not replica.loading:
                self._check_progress(replica, stall_seconds(config), "it generated nothing")

    def _check_progress(self, replica: _Replica, limit_seconds: float, complaint: str) -> None:
        """Gives a replica up if it has been silent for too long, or if the run is over."""
        with self._lock:
            if awake_time() - replica.last_progress > limit_seconds or self._closed:
                raise LostError(replica.failure or f"{complaint} in {limit_seconds:g} s")
            if self._unassigned and not replica.up:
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
            for sample in report.finished:
                del replica.requests[sample.key]
                self._deaths[index] = 0
            self._finished += report.finished
            self._pulse.tick()
            self._lock.notify_all()

    def _handle_failure(self, index: int, replica: _Replica, cause: str) -> None:
        """Kills what is left of a lost replica, and puts its requests first in the queue."""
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
                f"replica {index} starts again, and so do its {len(replica.requests)} unfinished "
                f"sample(s): {cause}"
            )
            groups = itertools.groupby(replica.requests.values(), lambda request: request.key.group)
            self._unassigned[:0] = [list(group) for _, group in groups]
            self._dispatch()
            self._pulse.tick()
