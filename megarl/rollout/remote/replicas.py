"""Trainer rank 0's view of the replicas: their work, their weights and their deaths."""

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
from megarl.rollout.fleet import Group
from megarl.rollout.remote.link import Address
from megarl.rollout.remote.messages import Load, Report, Setup
from megarl.rollout.remote.site import Site

MOST_DEATHS = 3  # of one replica in a row, with no sample finished in between
SEAT_SECONDS = 300  # for Ray to start its actors, on another node if need be


@dataclass
class _Life:
    name: str
    servers: Servers
    heard: float = field(default_factory=awake_time)
    up: bool = False
    loading: bool = False  # then its sender keeps the time
    version: int | None = None
    failure: str = ""  # that its sender saw
    requests: dict[Key, Request] = field(default_factory=dict)


class Replicas:
    """Any thread may call it. Each replica has a thread that listens to it and starts it again."""

    def __init__(
        self, site: Site, setup: Setup, pulse: Pulse, on_death: Callable[[str], None]
    ) -> None:
        self._site, self._setup, self._pulse, self._on_death = site, setup, pulse, on_death
        self._changed = threading.Condition()  # guards all below
        self._lives: dict[int, _Life] = {}
        self._held: list[Group] = []
        self._finished: list[Sample] = []
        self._error: Exception | None = None
        self._closed = self._started = False
        self._deaths = [0] * (site.settings.gpus // site.settings.tp)
        self._threads = [
            threading.Thread(target=self._keep, args=(index,), name="replica", daemon=True)
            for index in range(len(self._deaths))
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, groups: Sequence[Group]) -> None:
        with self._changed:
            self._held += groups
            self._dispatch()

    def poll(self) -> list[Sample]:
        with self._changed:
            if self._error:
                raise self._error
            finished, self._finished = self._finished, []
            return finished

    def wants_weights(self) -> bool:
        with self._changed:
            return any(life.up and life.version is None for life in self._lives.values())

    def begin_load(self, store: tuple[str, int], version: int) -> dict[int, Address]:
        """Tells those that lack this version to take it. The first time, it waits for all."""
        with self._changed:
            while not self._started and not self._error:
                self._started = sum(life.up for life in self._lives.values()) == len(self._threads)
                self._changed.wait(0 if self._started else None)
            if self._error:
                raise self._error
            due = {}
            for index, life in self._lives.items():
                if life.up and life.version != version:
                    due[index] = Address(*store, life.name, 1 + self._site.settings.tp)
                    life.loading = True
                    life.servers.tell(Load(due[index], version))
            return due

    def end_load(self, version: int, failures: Mapping[str, str]) -> None:
        with self._changed:
            for index, life in self._lives.items():
                if not life.loading:
                    continue
                life.heard, life.loading = awake_time(), False
                if life.name in failures:
                    life.failure, life.up = failures[life.name], False
                    continue
                if life.version is None and self._deaths[index]:
                    say(f"replica {index} is back, with the weights of step {version}")
                life.version = version
            self._dispatch()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for life in self._lives.values():
                life.servers.kill()
        for thread in self._threads:
            thread.join(5)

    def _dispatch(self) -> None:
        """Whole groups, which share a prompt in the prefix cache."""
        live = [life for _, life in sorted(self._lives.items()) if life.up]
        if not (live := [life for life in live if life.version is not None]):
            return
        new = defaultdict[str, list[Request]](list)
        for group in self._held:
            least = min(live, key=lambda life: len(life.requests))
            if not least.requests:
                least.heard = awake_time()
            least.requests |= {request.key: request for request in group}
            new[least.name] += group
        self._held = []
        for life in live:
            if life.name in new:
                life.servers.tell(new[life.name])

    def _keep(self, index: int) -> None:
        try:
            for number in itertools.count():
                with self._changed:
                    if self._closed or self._error:
                        return
                    servers = Servers(self._site.placement, index, self._site.settings.tp)
                    self._lives[index] = life = _Life(f"{index}.{number}", servers)
                try:
                    self._live(index, life)
                except LostError as cause:
                    self._bury(index, life, str(cause).strip())
        except Exception as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _live(self, index: int, life: _Life) -> None:
        run = self._setup.config.run
        while not life.servers.seated():
            self._check(life, SEAT_SECONDS, "Ray found no place for it")
        self._site.start(life.servers, life.name, self._setup)
        while True:
            for report in life.servers.listen():
                self._hear(index, life, report)
            if life.failure:
                raise LostError(life.failure)
            if not life.up:
                self._check(life, 60 * run.start_minutes, "it didn't come up")
            elif life.requests and not life.loading:
                self._check(life, 30 * run.stall_minutes, "it generated nothing")

    def _check(self, life: _Life, limit: float, complaint: str) -> None:
        with self._changed:
            if awake_time() - life.heard > limit or self._closed:
                raise LostError(life.failure or f"{complaint} in {limit:g} s")
            if self._held and not life.up:
                self._pulse.tick()  # work waits for this start, which has a limit of its own

    def _hear(self, index: int, life: _Life, report: Report) -> None:
        if isinstance(report.error, InputError):
            raise report.error
        if report.error and not self._started:
            raise RunError(f"replica {index} failed to start: {report.error}")
        if report.error:
            raise LostError(report.error)
        if report.warning:
            warn(f"replica {index}: {report.warning}")
        with self._changed:
            life.up, life.heard = not life.failure, awake_time()
            for sample in report.finished:
                del life.requests[sample.key]
                self._deaths[index] = 0
            self._finished += report.finished
            self._pulse.tick()
            self._changed.notify_all()

    def _bury(self, index: int, life: _Life, cause: str) -> None:
        with self._changed:
            if self._closed:
                return
            self._on_death(self._lives.pop(index).name)
            life.servers.kill()
            self._deaths[index] += 1
            if self._deaths[index] == MOST_DEATHS:
                raise RunError(
                    f"replica {index} died {MOST_DEATHS} times in a row without finishing a "
                    f"sample. The last time, {cause}"
                )
            warn(
                f"replica {index} starts again, and so do its {len(life.requests)} unfinished "
                f"sample(s): {cause}"
            )
            groups = itertools.groupby(life.requests.values(), lambda request: request.key.group)
            self._held[:0] = [list(group) for _, group in groups]
            self._dispatch()
            self._pulse.tick()
