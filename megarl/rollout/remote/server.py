"""The program of one rank of a split replica, `server.py CHANNEL`. It generates until killed."""

import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import NoReturn

from megarl.cluster import mailbox
from megarl.cluster.signals import JOB_SIGNALS
from megarl.cluster.world import World, join_world, lost_a_rank
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.errors import InputError, RunError
from megarl.reshard.changes import ReceivedWeights
from megarl.reshard.engine_cuts import engine_cuts
from megarl.reshard.expert_exchange import ExpertExchange
from megarl.reshard.expert_plan import ExpertPlan
from megarl.reshard.expert_weights import ExpertUpdate
from megarl.rollout.remote.adapters import Merger
from megarl.rollout.remote.link import Address, Link
from megarl.rollout.remote.messages import Cancel, Command, Finished, Generate, Load, Report, Setup
from megarl.rollout.remote.site import card_name
from megarl.rollout.runner import Runner
from megarl.rollout.start import start_engine
from megarl.rollout.weight_check import WeightCheck

REPORT_SECONDS = 0.5  # between signs of life
_BYSTANDER_SECONDS = 5  # that a rank which only lost a peer waits, so that the cause comes first


class Server:
    """Runs an engine on the commands that come over `channel` and to its mailbox."""

    def __init__(self, setup: Setup, world: World, channel: Connection) -> None:
        if card_name(world.device) in setup.trainer_cards:
            raise InputError(
                "Ray gave a replica a GPU that a trainer rank is on. Start the ranks with "
                "--ray auto, or keep their GPUs out of the cluster in RAY_ADDRESS."
            )
        self._world = world
        self._channel = channel
        self._merger = None
        if setup.base:
            self._merger = Merger(
                setup.base, setup.config, setup.spec, setup.backend.dtype, world.device
            )
        self._engine = start_engine(setup.config, setup.spec, setup.backend, world)
        self._runner = Runner(self._engine, setup.config.rollout.keep_kv_cache, setup.stops)
        self._mailbox = mailbox.Mailbox(setup.network) if world.rank == 0 else None
        self._reply_to: dict[Key, mailbox.Address] = {}
        self._gathered: list[Request] = []  # that wait to start together
        self._links: dict[Address, Link] = {}
        self._received = None
        if setup.config.rollout.sync_changes:
            cuts = engine_cuts(setup.spec, setup.config.rollout)
            self._received = ReceivedWeights(cuts, world.rank)

    def serve(self) -> NoReturn:
        """Follows commands and generates, for ever. Requests come only once it has weights."""
        self._world.barrier()
        if self._mailbox:
            threading.Thread(target=self._read_channel, args=(self._mailbox,), daemon=True).start()
            self._channel.send(Report(self._mailbox.address))
        next_report_time = 0.0
        unreported = 0
        while True:
            for command in self._next_commands():
                if isinstance(command, Load):
                    self._load_weights(command)
                elif isinstance(command, Cancel):
                    self._runner.cancel(command.keys)
                else:
                    self._start(command)
            if self._runner:
                finished = self._runner.step()
                self._reply(finished)
                unreported += len(finished)
            if self._mailbox and time.monotonic() > next_report_time:
                self._channel.send(Report(finished=unreported, unfinished=len(self._runner)))
                next_report_time = time.monotonic() + REPORT_SECONDS
                unreported = 0

    def _read_channel(self, inbox: mailbox.Mailbox) -> None:
        try:
            while True:
                inbox.send(inbox.address, self._channel.recv())
        finally:
            os._exit(1)  # its actor is gone

    def _next_commands(self) -> list[Command]:
        """The commands that the first rank has received. With no work, it waits a while for one."""
        commands = []
        if self._mailbox:
            commands = self._mailbox.receive(0 if self._runner else REPORT_SECONDS)
        return self._world.broadcast(commands)

    def _start(self, command: Generate) -> None:
        self._reply_to |= {request.key: command.reply_to for request in command.requests}
        if not command.together:
            self._runner.add(command.requests)
            return
        self._gathered += command.requests
        if len(self._gathered) == command.together:
            self._runner.add(sorted(self._gathered, key=lambda request: request.key))
            self._gathered = []

    def _reply(self, finished: list[Sample]) -> None:
        """Sends each sample to the rank that asked for it."""
        by_address = defaultdict[mailbox.Address, list[Sample]](list)
        for sample in finished:
            by_address[self._reply_to.pop(sample.key)].append(sample)
        if self._mailbox:
            for address, samples in by_address.items():
                self._mailbox.send(address, Finished(samples, self._mailbox.address))

    def _load_weights(self, load: Load) -> None:
        self._runner.pause()
        if self._world.rank == 0:
            self._channel.send(Report(pace=self._runner.clock.take("engine", 0, None)))
        link = self._link(load.address)
        experts = self._receive_experts(load.address, load.experts) if load.experts else None
        check = WeightCheck(self._engine, load.version)
        buckets = self._received.decode(link.receive()) if self._received else link.receive()
        if self._merger:
            buckets = self._merger(buckets)
        self._engine.load_weights(check.watch(buckets), experts)
        self._runner.resume(load.version)
        link.barrier()
        warning = check.warning(self._world)
        if warning and self._world.rank == 0:
            self._channel.send(Report(warning=warning))

    def _receive_experts(self, address: Address, plan: ExpertPlan) -> ExpertUpdate:
        """Takes the fingerprints now. The experts arrive as the engine asks for them."""
        expert_address = address.for_experts(plan)
        expert_link = self._link(expert_address)
        (bucket,) = self._link(address).receive()
        (fingerprints,) = bucket.values()
        member = self._rank_in(expert_address)
        exchange = ExpertExchange(plan, member, fingerprints.dtype, self._world.device)
        return ExpertUpdate(fingerprints, exchange.run(None, expert_link.all_to_all))

    def _link(self, address: Address) -> Link:
        """Connects on the first call for an address."""
        if address not in self._links:
            self._links[address] = Link(address, self._rank_in(address), self._world.device)
            self._links[address].connect()
        return self._links[address]

    def _rank_in(self, address: Address) -> int:
        return address.size - self._world.size + self._world.rank


def main() -> None:
    for number in JOB_SIGNALS:  # they are for the trainer, which ends the replicas itself
        signal.signal(number, signal.SIG_IGN)
    channel = Connection(int(sys.argv[1]))
    setup: Setup = channel.recv()
    # A private Ray cluster has passed on this variable of the trainer's launcher.
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    if setup.config.rollout.tp == 1:
        os.environ.pop("WORLD_SIZE", None)  # a world of one needs no rendezvous
    try:
        with join_world(setup.config.run) as world:
            Server(setup, world, channel).serve()
    except Exception as error:
        if lost_a_rank(error.__context__ or error):
            time.sleep(_BYSTANDER_SECONDS)
        explained = isinstance(error, InputError | RunError)
        channel.send(Report(error=error if explained else RunError(traceback.format_exc())))
        os._exit(1)  # NCCL can hang on its way out


if __name__ == "__main__":
    main()
