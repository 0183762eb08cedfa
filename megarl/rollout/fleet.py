"""All of a run's engines, as the scheduler sees them."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Protocol

from torch import Tensor

from megarl.cluster.mailbox import Address
from megarl.cluster.world import World
from megarl.config.schema import Rollout
from megarl.data.sample import Sample
from megarl.engines.engine import Engine, Request
from megarl.monitor.console import warn
from megarl.monitor.pace import Pace
from megarl.reshard.expert_source import ExpertSource
from megarl.reshard.expert_weights import ExpertUpdate
from megarl.rollout.calls import StopStrings
from megarl.rollout.episodes.host import EpisodeHost
from megarl.rollout.episodes.runner import EpisodeRunner
from megarl.rollout.order import Order
from megarl.rollout.runner import Runner
from megarl.rollout.weight_check import WeightCheck

Roster = list[Address | None]  # of each remote replica. None: it takes no requests now


class Fleet(Protocol):
    """The engine replicas of a run, wherever they are placed."""

    replicas: int
    restarts: int  # of replicas, so far
    # Remote engines run by themselves, and each rank submits and polls from a thread of its own.
    # Otherwise the ranks of a replica make the same calls, and `poll` does the generating.
    remote: bool

    def submit(self, requests: Sequence[Request], replica: int, together: int = 0) -> None:
        """Gives requests to a replica. A rank's call for another's colocated one does nothing.

        With `together`, a remote replica waits until it has so many from all ranks, and starts
        them in the order of their keys, so that its batches don't depend on timing.
        """

    def poll(self) -> list[Sample]:
        """Returns the samples that have finished, each once and on one rank.

        The fleet ticks the world's pulse as it makes progress, so that no stall is reported.
        """

    def pause(self) -> None:
        """Gives the trainer its GPUs, if the engines share them."""

    def load_weights(
        self,
        buckets: Iterable[dict[str, Tensor]],
        version: int,
        experts: ExpertSource | None = None,
    ) -> None:
        """Replaces the engines' weights, so that later tokens have `version`. All ranks call it."""

    def take_paces(self) -> list[Pace]:
        """The replicas' work since the last call, as far as this rank knows of it."""

    def close(self) -> None:
        """Stops the replicas."""


class RemoteFleet(Fleet, Protocol):
    """A `Fleet` whose replicas come and go. A rank gets back the samples that it asked for."""

    def wants_weights(self) -> bool:
        """Whether a replica has restarted and waits for `load_weights`. Only rank 0 may ask."""

    def roster(self) -> Roster:
        """The replicas as they are now. Only rank 0 may ask."""

    def follow(self, roster: Roster) -> None:
        """Uses these replicas from now on, for this rank's unfinished requests too."""


class Colocated:
    """A `Fleet` with an engine in every trainer rank. A replica's first rank gets its samples."""

    remote = False
    restarts = 0

    def __init__(
        self,
        engine: Engine,
        world: World,
        settings: Rollout,
        stops: StopStrings | None = None,
        episodes: EpisodeHost | None = None,
    ) -> None:
        """With episodes, each replica's first rank passes their host."""
        self._engine = engine
        self._world = world
        self._settings = settings
        self._runner: Runner | EpisodeRunner = Runner(engine, settings.keep_kv_cache, stops)
        self._clock = self._runner.clock
        if settings.has_episodes:
            self._runner = EpisodeRunner(self._runner, episodes, world, settings.tp)
        self._episodes = episodes
        self._has_weights = False
        self.replicas = world.size // settings.tp
        self._replica = world.rank // settings.tp  # the one that this rank is part of
        self._is_first_of_replica = world.rank % settings.tp == 0

    def submit(self, requests: Sequence[Request], replica: int, together: int = 0) -> None:
        if replica == self._replica:
            self._runner.add(requests)

    def poll(self) -> list[Sample]:
        if self._runner:
            self._world.pulse.tick()
        finished = self._runner.step()
        return finished if self._is_first_of_replica else []

    def pause(self) -> None:
        self._runner.pause()

    def load_weights(
        self,
        buckets: Iterable[dict[str, Tensor]],
        version: int,
        experts: ExpertSource | None = None,
    ) -> None:
        self._runner.pause()
        update = experts.for_own_engine() if experts else None
        if self._settings.max_staleness:
            check = WeightCheck(self._engine, version)
            self._load(check.watch(buckets), update)
            warning = check.warning(self._world)
            if warning and self._world.rank == 0:
                warn(warning)
        else:
            self._load(buckets, update)
        self._runner.resume(version)

    def take_paces(self) -> list[Pace]:
        return [self._clock.take("engine", self._replica, self._world.rank)]

    def close(self) -> None:
        """The engine itself ends with the process."""
        if self._episodes is not None:
            self._episodes.close()

    def _load(self, buckets: Iterable[dict[str, Tensor]], experts: ExpertUpdate | None) -> None:
        if self._settings.sync_weights or not self._has_weights:
            self._engine.load_weights(buckets, experts)
            self._has_weights = True
        else:
            # The stream is a collective, and the weight check must see what the engine missed.
            for _ in chain(experts.parts if experts else (), buckets):
                pass


def generate_unscored(
    fleet: Fleet, orders: Sequence[Order], world: World, seed: int
) -> list[Sample]:
    """Runs orders on a colocated fleet, with no reward. Every rank gets every sample, by key."""
    requests = [request for order in orders for request in order.requests(seed)]
    total = len(requests)
    bounds = [total * replica // fleet.replicas for replica in range(fleet.replicas + 1)]
    for replica, (start, end) in enumerate(pairwise(bounds)):
        fleet.submit(requests[start:end], replica)
    samples: list[Sample] = []
    while len(samples) < total:
        for finished in world.gather(fleet.poll()):
            samples += finished
    return sorted(samples, key=lambda sample: sample.key)
