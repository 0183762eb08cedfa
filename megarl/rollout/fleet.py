"""All of a run's engines, as the scheduler sees them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from megarl.cluster.world import World
from megarl.data.sample import Sample
from megarl.rollout.engine import Engine, Request
from megarl.rollout.runner import Runner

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

    def load_weights(self, buckets: Iterable[dict[str, Tensor]] | None, version: int) -> None:
        """All ranks. Every token sampled after it has this version.

        None keeps the old weights, and is for engines inside the ranks alone.
        """

    def wants_weights(self) -> bool:
        """On rank 0: a replica has started again, and waits for `load_weights`."""

    def close(self) -> None: ...


class Colocated:
    """An engine in every rank. A replica's first rank gets its samples."""

    remote, restarts = False, 0

    def __init__(self, engine: Engine, world: World, tp: int, keep_kv_cache: bool) -> None:
        self._engine, self._world, self._tp = engine, world, tp
        self._runner, self.replicas = Runner(engine, keep_kv_cache), world.size // tp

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

    def load_weights(self, buckets: Iterable[dict[str, Tensor]] | None, version: int) -> None:
        self._runner.pause()
        if buckets is not None:
            self._engine.load_weights(buckets)
        self._runner.resume(version)

    def wants_weights(self) -> bool:
        return False

    def close(self) -> None:
        """The engine ends with the process."""
