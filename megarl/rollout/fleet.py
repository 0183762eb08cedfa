"""All of a run's engines, as the scheduler sees them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from megarl.cluster.world import World
from megarl.config.schema import Rollout
from megarl.data.sample import Sample
from megarl.engines.engine import Engine, Request
from megarl.monitor.console import warn
from megarl.rollout.runner import Runner
from megarl.rollout.weight_check import WeightCheck, alarm

Group = Sequence[Request]  # of one prompt


class Fleet(Protocol):
    replicas: int
    restarts: int  # of replicas, so far
    # Engines that run by themselves. Rank 0 alone submits and polls, from a thread of its own.
    # Otherwise every rank makes the same calls, and `poll` does the generating.
    remote: bool

    def submit(self, groups: Sequence[Group]) -> None: ...

    def poll(self) -> list[Sample]:
        """Samples that have finished, each once and on one rank. Progress ticks the pulse."""

    def pause(self) -> None:
        """Gives the trainer its GPUs, if the engines share them."""

    def load_weights(self, buckets: Iterable[dict[str, Tensor]], version: int) -> None:
        """All ranks. Every token sampled after it has this version."""

    def wants_weights(self) -> bool:
        """On rank 0: a replica has started again, and waits for `load_weights`."""

    def close(self) -> None: ...


class Colocated:
    """An engine in every rank. A replica's first rank gets its samples."""

    remote, restarts = False, 0

    def __init__(self, engine: Engine, world: World, settings: Rollout) -> None:
        self._engine = engine
        self._world = world
        self._settings = settings
        self._tp = settings.tp
        self._runner = Runner(engine, settings.keep_kv_cache)
        self._has_weights = False
        self.replicas = world.size // settings.tp

    def submit(self, groups: Sequence[Group]) -> None:
        own, loads = (
            self._world.rank // self._tp,
            self._world.gather(len(self._runner))[:: self._tp],
        )
        if not any(loads):  # equal runs of samples, even if there are fewer groups than replicas
            work = [request for group in groups for request in group]
            first, last = (len(work) * (own + i) // self.replicas for i in (0, 1))
            return self._runner.add(work[first:last])
        for group in groups:
            loads[least := loads.index(min(loads))] += len(group)
            self._runner.add(group if least == own else ())

    def poll(self) -> list[Sample]:
        if self._runner:
            self._world.pulse.tick()
        finished = self._runner.step()
        return [] if self._world.rank % self._tp else finished

    def pause(self) -> None:
        self._runner.pause()

    def load_weights(self, buckets: Iterable[dict[str, Tensor]], version: int) -> None:
        self._runner.pause()
        if self._settings.max_staleness:
            check = WeightCheck(self._engine, version)
            self._load(check.watch(buckets))
            wrong = max(self._world.gather(check.wrong))
            if wrong and self._world.rank == 0:
                warn(alarm(version, wrong))
        else:
            self._load(buckets)
        self._runner.resume(version)

    def _load(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        if self._settings.sync_weights or not self._has_weights:
            self._engine.load_weights(buckets)
            self._has_weights = True
        else:
            for _ in buckets:  # they still come, for the alarms to miss them
                pass

    def wants_weights(self) -> bool:
        return False

    def close(self) -> None:
        """The engine ends with the process."""
