"""Ranks on one Ray node that exchange messages with this process, and print through it."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.ray_actor import Seat, ServerActor
from megarl.cluster.ray_place import check_folder, seat_variables

_WAIT_SECONDS = 0.2
_ACTOR = ray.remote(num_cpus=0, max_concurrency=2)(ServerActor)  # one thread listens, one tells


class LostError(Exception):
    """One of the ranks, or its actor, is gone."""


class Servers:
    def __init__(self, placement: Any, bundle: int, count: int) -> None:
        actor = _ACTOR.options(
            num_gpus=int("GPU" in placement.bundle_specs[bundle]),
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
        )
        self._actors, self._folder = [actor.remote() for _ in range(count)], os.getcwd()
        self._seating = [actor.seat.remote(self._folder) for actor in self._actors]
        self._calls: dict[Any, int] = {}
        self.seats: list[Seat] = []

    def seated(self) -> bool:
        """Waits a moment for Ray to start the actors."""
        if not ray.wait(self._seating, num_returns=len(self._seating), timeout=_WAIT_SECONDS)[1]:
            self.seats = _get(self._seating)
            check_folder(self.seats, self._folder)
        return bool(self.seats)

    def start(
        self, arguments: Sequence[str], extra: Callable[[int], dict[str, str]], hello: object
    ) -> None:
        """Runs `python ARGUMENTS CHANNEL` on each, with `hello` as its first message."""
        starts = []
        for rank, actor in enumerate(self._actors):
            env = seat_variables(self.seats, rank) | extra(rank)
            starts.append(actor.serve.remote(arguments, env, self._folder, pickle.dumps(hello)))
        _get(starts)
        self._calls = {actor.listen.remote(): rank for rank, actor in enumerate(self._actors)}

    def tell(self, message: object) -> None:
        """The first rank. It never waits, and messages may overtake each other."""
        self._actors[0].tell.remote(pickle.dumps(message))

    def listen(self) -> Iterator[Any]:
        """Waits a moment for any rank's messages."""
        for call in ray.wait(list(self._calls), timeout=_WAIT_SECONDS)[0]:
            rank, (code, texts, messages) = self._calls.pop(call), _get(call)
            with contextlib.suppress(OSError):
                os.write(2, b"".join(texts))
            if code is None:
                self._calls[self._actors[rank].listen.remote()] = rank
            yield from map(pickle.loads, messages)
            if code is not None:
                ending = f"died of signal {-code}" if code < 0 else f"exited with status {code}"
                raise LostError(f"its rank {rank}, on {self.seats[rank].ip}, {ending}")

    def kill(self) -> None:
        """The kernel ends each rank with its actor."""
        for actor in self._actors:
            ray.kill(actor)


def _get(calls: Any) -> Any:
    try:
        return ray.get(calls)
    except RayError as error:
        raise LostError(f"Ray lost an actor of it. {error}") from None
