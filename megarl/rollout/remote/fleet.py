"""Split placement: engines that generate on GPUs of their own while the trainer trains."""

import atexit
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

import torch.distributed as dist

from megarl.cluster.mailbox import open_mailbox
from megarl.cluster.ray_connect import QUIET, variables
from megarl.cluster.store import serve_store
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Sample
from megarl.engines.engine import Request
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.monitor.pace import Pace
from megarl.reshard.changes import SentWeights, encode
from megarl.reshard.engine_cuts import engine_cuts
from megarl.reshard.expert_source import ExpertSource
from megarl.rollout.calls import StopStrings
from megarl.rollout.episodes.host import EpisodeHost
from megarl.rollout.fleet import Roster
from megarl.rollout.remote.adapters import AdaptedBase
from megarl.rollout.remote.courier import Courier
from megarl.rollout.remote.link import Address, Bucket, Link, Sender
from megarl.rollout.remote.messages import Setup, stall_seconds
from megarl.rollout.remote.site import card_name, open_site, shares_gpu, trainer_host

_RAY_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", *QUIET)


class Split:
    """A `RemoteFleet` whose replicas run on Ray.

    Rank 0 supervises the replicas. Replica i gets its weights from rank i % size, and its
    experts from all the ranks of copy i % copies.
    """

    remote = True

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        backend: Backend,
        world: World,
        stops: StopStrings | None = None,
        episodes: EpisodeHost | None = None,
        base: AdaptedBase | None = None,
    ) -> None:
        """Returns while the replicas are still starting. With episodes, each rank has a host."""
        self._episodes = episodes
        self._world = world
        self._cuts = engine_cuts(spec, config.rollout)
        self._versions: dict[str, int] = {}  # sent to each replica, which a restart renames
        self._timeout_seconds = stall_seconds(config)
        self.replicas = config.rollout.gpus // config.rollout.tp
        self.restarts = 0  # counted on rank 0 alone
        self._senders: dict[tuple[int, str], Sender] = {}  # by replica, and what they carry
        self._cleanup = ExitStack()
        atexit.register(self.close)  # for a trainer that fails to load
        if episodes is not None:
            self._cleanup.callback(episodes.close)

        mailbox = self._cleanup.enter_context(closing(open_mailbox(world, trainer_host())))
        self._courier = Courier(mailbox)
        self._replica_of: dict[int, int] = {}  # for each group with episodes under way
        self._playing = Counter[int]()  # and their number

        cards = world.gather("" if shares_gpu() else card_name(world.device))
        cards = [card for card in cards if card]
        setup = Setup(config, spec, backend, cards, mailbox.network, stops, base)
        self._store_address = world.from_first(lambda: self._start_replicas(setup))
        self._store = dist.TCPStore(*self._store_address)
        if config.reward.nodes != "local":  # then every rank joins Ray, which may be a private one
            own = {name: os.environ[name] for name in _RAY_VARIABLES if name in os.environ}
            self._cleanup.enter_context(variables(world.broadcast(own)))

    def submit(self, requests: Sequence[Request], replica: int, together: int = 0) -> None:
        if self._episodes is None:
            self._courier.submit(((request, replica) for request in requests), together)
            return
        # All the turns of a group's episodes go to one replica, for its prefix cache.
        self._replica_of |= {request.key.group: replica for request in requests}
        self._playing.update(request.key.group for request in requests)
        self._episodes.add(requests)

    def poll(self) -> list[Sample]:
        finished = self._courier.poll()
        if self._episodes is None:
            return finished
        self._episodes.answer(finished)
        progress = self._episodes.poll(0)
        self._courier.submit((call, self._replica_of[call.key.group]) for call in progress.calls)
        self._courier.cancel(progress.withdrawn)
        for group, _ in (episode.key for episode in progress.finished):
            self._playing[group] -= 1
            if not self._playing[group]:
                del self._playing[group], self._replica_of[group]
        if self._episodes.are_playing:
            self._world.pulse.tick()  # no stall: each episode has a time limit of its own
        return progress.finished

    def pause(self) -> None:
        """Does nothing, because the trainer has GPUs of its own."""

    def wants_weights(self) -> bool:
        return self._replicas.wants_weights()

    def roster(self) -> Roster:
        return self._replicas.roster()

    def follow(self, roster: Roster) -> None:
        self._courier.follow(roster)

    def load_weights(
        self, buckets: Iterable[Bucket], version: int, experts: ExpertSource | None = None
    ) -> None:
        """Sends the weights to replicas that lack them. One that is lost meanwhile drops out."""
        world = self._world
        plan = experts.to_replicas.plan if experts else None
        addresses = world.from_first(
            lambda: self._replicas.begin_load(self._store_address, version, plan)
        )
        senders = []
        expert_senders = []
        # A connection waits for all its ranks, so all connect in one order.
        for index, address in addresses.items():
            if index % world.size == world.rank:
                senders.append(self._sender(index, address, 0))
            if experts and index % experts.copies == experts.copy:
                exchange = experts.to_replicas
                expert_address = address.for_experts(exchange.plan)
                expert_senders.append(self._sender(index, expert_address, exchange.member))

        if experts:
            self._call_all(senders, Link.send, {"fingerprints": experts.fingerprints})
            self._call_all(senders, Link.send, {})
            self._send_experts(expert_senders, experts)
        self._send_dense(senders, buckets, [address.name for address in addresses.values()])
        self._versions |= {address.name: version for address in addresses.values()}
        self._call_all(senders, Link.send, {})  # the end of the stream
        self._call_all(senders, Link.barrier)  # the replicas have resumed

        own_failures = {
            each.name: each.failure for each in senders + expert_senders if each.failure
        }
        failures: dict[str, str] = {}
        for failures_of_rank in world.gather(own_failures):
            failures |= failures_of_rank
        if world.rank == 0:
            self._replicas.end_load(version, failures)

    def take_paces(self) -> list[Pace]:
        return self._replicas.take_paces() if self._world.rank == 0 else []

    def close(self) -> None:
        atexit.unregister(self.close)
        while self._senders:
            _, sender = self._senders.popitem()
            sender.close()
        self._cleanup.close()

    def _send_dense(
        self, senders: Sequence[Sender], buckets: Iterable[Bucket], replicas: Sequence[str]
    ) -> None:
        """Changes will do only if all the `replicas` have the version before."""
        held = {self._versions.get(name, -1) for name in replicas}
        if isinstance(buckets, SentWeights) and held == {buckets.version}:
            for bucket in buckets.changes():
                if senders:
                    self._call_all(senders, Link.send, *encode(bucket, self._cuts))
        else:
            for bucket in buckets:
                self._call_all(senders, Link.send, bucket, self._cuts)

    def _send_experts(self, senders: Sequence[Sender], experts: ExpertSource) -> None:
        """Every replica gets the same bytes, so each round is packed once."""
        if not senders:
            return
        exchange = experts.to_replicas
        for round_ in exchange.plan.rounds:
            self._call_all(senders, Link.all_to_all, exchange.buffers(round_, experts.weights))

    def _start_replicas(self, setup: Setup) -> tuple[str, int]:
        """Runs on rank 0. Returns the host and port of the store through which links connect."""
        site = self._cleanup.enter_context(open_site(setup.config.rollout, self._world.device))
        from megarl.rollout.remote.replicas import Replicas  # Ray is imported once it is set up

        host = trainer_host()
        store = serve_store(host)

        def on_death(name: str) -> None:
            store.set(_death_key(name), "")
            self.restarts += 1

        self._replicas: Replicas = Replicas(site, setup, self._world.pulse, on_death)
        self._cleanup.enter_context(closing(self._replicas))
        return host, store.port

    def _sender(self, index: int, address: Address, rank: int) -> Sender:
        """The sender for a replica, which connects anew if the replica has restarted."""
        previous = self._senders.get((index, address.carries))
        if previous and previous.name == address.name:
            return previous
        if previous:
            previous.close()

        def is_dead() -> bool:
            return self._store.check([_death_key(address.name)])

        sender = Sender(address, rank, self._world.device, self._timeout_seconds, is_dead)
        self._world.pulse.tick()
        self._senders[index, address.carries] = sender
        return sender

    def _call_all(
        self, senders: Sequence[Sender], method: Callable[..., None], *arguments: object
    ) -> None:
        """Calls a method of `Link` for all the senders at once, and waits for them."""
        for sender in senders:
            sender.begin(method, *arguments)
        for sender in senders:
            sender.finish()
        self._world.pulse.tick()


def _death_key(name: str) -> str:
    """The store's key by which rank 0 tells the other ranks that a replica has died."""
    return f"dead/{name}"
