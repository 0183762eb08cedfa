"""Split placement: engines that generate on GPUs of their own while the trainer trains."""

import atexit
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

import torch.distributed as dist

from megarl.cluster.store import serve_store
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Sample
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.rollout.fleet import Group
from megarl.rollout.remote.link import Address, Bucket, Link, Sender
from megarl.rollout.remote.messages import Setup
from megarl.rollout.remote.site import card_name, open_site, shares_gpu, trainer_host


class Split:
    """Rank 0 keeps the replicas. Replica i gets its weights from rank i % size."""

    remote = True

    def __init__(self, config: Config, spec: ModelSpec, backend: Backend, world: World) -> None:
        """Returns while the replicas are still starting."""
        self._world, self._patience = world, 30 * config.run.stall_minutes
        self.replicas = config.rollout.gpus // config.rollout.tp
        self.restarts = 0  # rank 0 alone knows
        self._senders: dict[int, Sender] = {}
        self._stack = ExitStack()
        atexit.register(self.close)  # for a trainer that fails to load
        cards = world.gather("" if shares_gpu() else card_name(world.device))
        setup = Setup(config, spec, backend, [card for card in cards if card])
        self._meeting = world.from_first(lambda: self._start(setup))
        self._store = dist.TCPStore(*self._meeting)

    def _start(self, setup: Setup) -> tuple[str, int]:
        site = self._stack.enter_context(open_site(setup.config.rollout, self._world.device))
        from megarl.rollout.remote.replicas import Replicas  # Ray is imported once it is set up

        server = serve_store(host := trainer_host())

        def on_death(name: str) -> None:
            server.set(f"dead/{name}", "")
            self.restarts += 1

        self._replicas: Replicas = Replicas(site, setup, self._world.pulse, on_death)
        self._stack.enter_context(closing(self._replicas))
        return host, server.port

    def submit(self, groups: Sequence[Group]) -> None:
        self._replicas.submit(groups)

    def poll(self) -> list[Sample]:
        return self._replicas.poll()

    def pause(self) -> None:
        """The trainer's GPUs are its own."""

    def wants_weights(self) -> bool:
        return self._replicas.wants_weights()

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """A replica that is lost meanwhile drops out, and the stream runs to its end."""
        world = self._world
        due = world.from_first(lambda: self._replicas.begin_load(self._meeting, version))
        senders = [self._sender(i, at) for i, at in due.items() if i % world.size == world.rank]

        def together(call: Callable[..., None], *arguments: object) -> None:
            for sender in senders:
                sender.begin(call, *arguments)
            for sender in senders:
                sender.finish()
            world.pulse.tick()

        for bucket in buckets:
            together(Link.send, bucket)
        together(Link.send, {})
        together(Link.meet)  # they have resumed
        failures = world.gather([(s.name, s.failure) for s in senders if s.failure])
        if world.rank == 0:
            self._replicas.end_load(version, dict(pair for own in failures for pair in own))

    def _sender(self, index: int, address: Address) -> Sender:
        if (sender := self._senders.get(index)) and sender.name == address.name:
            return sender
        if sender:
            sender.close()
        keys, device = [f"dead/{address.name}"], self._world.device
        sender = Sender(address, device, self._patience, lambda: self._store.check(keys))
        self._world.pulse.tick()
        self._senders[index] = sender
        return sender

    def close(self) -> None:
        atexit.unregister(self.close)
        while self._senders:
            self._senders.popitem()[1].close()
        self._stack.close()
