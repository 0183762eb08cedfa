"""Episodes on a colocated replica."""

import time
from collections.abc import Iterable
from typing import Any

from megarl.cluster.world import World
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.rollout.calls import Call
from megarl.rollout.episodes.host import EpisodeHost, Progress
from megarl.rollout.runner import Runner

IDLE_SECONDS = 0.01  # that a round waits for a call when the engine has none


class EpisodeRunner:
    """Stands in for a `Runner`, and runs whole episodes on it.

    Only a replica's first rank has a `host`, and shares its calls with the other `tp` - 1. So
    all ranks of the world must step together.
    """

    def __init__(self, runner: Runner, host: EpisodeHost | None, world: World, tp: int) -> None:
        self._runner = runner
        self._host = host
        self._world = world
        self._tp = tp

    def __len__(self) -> int:
        """The number of episodes that `step` has yet to return."""
        return 0 if self._host is None else len(self._host)

    def add(self, requests: Iterable[Request]) -> None:
        if self._host is not None:
            self._host.add(requests)

    def step(self) -> list[Sample]:
        """Generates for one round. Returns the episodes that have ended."""
        progress = Progress([], [], [])
        if self._host is not None:
            is_waiting = len(self._host) and not self._runner
            start = time.perf_counter()
            progress = self._host.poll(IDLE_SECONDS if is_waiting else 0)
            if is_waiting:
                self._runner.clock.idle_seconds += time.perf_counter() - start
        calls, withdrawn = self._share(progress.calls, progress.withdrawn)
        self._runner.add(calls)
        self._runner.cancel(withdrawn)
        turns = self._runner.step()
        if self._host is not None:
            self._host.answer(turns)
        return progress.finished

    def pause(self) -> None:
        self._runner.pause()
        if self._host is not None:
            self._host.pause()

    def resume(self, version: int) -> None:
        self._runner.resume(version)

    def _share(self, calls: list[Call], withdrawn: list[Key]) -> tuple[list[Call], list[Key]]:
        """Those of the replica's first rank."""
        if self._tp == 1:
            return calls, withdrawn
        world = self._world
        first = world.rank - world.rank % self._tp
        outgoing: list[Any] = [None] * world.size
        if world.rank == first:
            outgoing[first : first + self._tp] = [(calls, withdrawn)] * self._tp
        calls, withdrawn = world.exchange(outgoing)[first]
        return calls, withdrawn
