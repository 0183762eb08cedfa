"""Ranks on one Ray node that exchange messages with this process, and print through it."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.ray_actor import Location, ServerActor
from megarl.cluster.ray_place import check_folder, location_variables

_WAIT_SECONDS = 0.2
_ACTOR = ray.remote(num_cpus=0, max_concurrency=2)(ServerActor)  # to send while it receives


class LostError(Exception):
    """One of the ranks, or its actor, is gone."""


class Servers:
    """The `count` ranks in one bundle of a placement group, each run by an actor."""

    def __init__(self, placement: Any, bundle: int, count: int) -> None:
        actor_class = _ACTOR.options(
            num_gpus=int("GPU" in placement.bundle_specs[bundle]),
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
        )
        self._folder = os.getcwd()
        self._actors = [actor_class.remote() for _ in range(count)]
        self._location_calls = [actor.locate.remote(self._folder) for actor in self._actors]
        self._receive_calls: dict[Any, int] = {}  # the rank of each open call
        self.locations: list[Location] = []

    def is_placed(self) -> bool:
        """Whether Ray has started the actors. It waits a moment for them."""
        calls = self._location_calls
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=_WAIT_SECONDS)
        if not pending:
            self.locations = _get(calls)
            check_folder(self.locations, self._folder)
        return bool(self.locations)

    def start(
        self, arguments: Sequence[str], extra: Callable[[int], dict[str, str]], hello: object
    ) -> None:
        """Runs `python ARGUMENTS CHANNEL` on each, with `hello` as its first message.

        `extra` gives a rank's further environment variables.
        """
        message = pickle.dumps(hello)
        calls = []
        for rank, actor in enumerate(self._actors):
            variables = location_variables(self.locations, rank) | extra(rank)
            calls.append(actor.serve.remote(arguments, variables, self._folder, message))
        _get(calls)
        for rank in range(len(self._actors)):
            self._ask_for_messages(rank)

    def send(self, message: object) -> None:
        """Sends to the first rank. It never waits, and messages may overtake each other."""
        self._actors[0].send.remote(pickle.dumps(message))

    def receive(self) -> Iterator[Any]:
        """Waits a moment for any rank's messages, and prints its output."""
        ready, _ = ray.wait(list(self._receive_calls), timeout=_WAIT_SECONDS)
        for call in ready:
            rank = self._receive_calls.pop(call)
            output, messages = _get(call)
            with contextlib.suppress(OSError):
                os.write(2, output.stdout + output.stderr)
            status = output.status
            if status is None:
                self._ask_for_messages(rank)
            yield from map(pickle.loads, messages)
            if status is not None:
                end = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
                raise LostError(f"its rank {rank}, on {self.locations[rank].ip}, {end}")

    def _ask_for_messages(self, rank: int) -> None:
        self._receive_calls[self._actors[rank].receive.remote()] = rank

    def kill(self) -> None:
        """Kills the actors. The kernel ends each rank with its actor."""
        for actor in self._actors:
            ray.kill(actor)


def _get(calls: Any) -> Any:
    try:
        return ray.get(calls)
    except RayError as error:
        raise LostError(f"Ray lost an actor of it. {error}") from None
