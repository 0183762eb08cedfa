"""`server.py CHANNEL` is one rank of a replica. It generates until it is killed."""

import os
import queue
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from megarl.cluster.signals import JOB_SIGNALS
from megarl.cluster.world import World, join_world, lost_a_rank
from megarl.errors import InputError, RunError
from megarl.rollout.remote.link import Link
from megarl.rollout.remote.messages import Command, Load, Report, Setup
from megarl.rollout.remote.site import card_name
from megarl.rollout.runner import Runner
from megarl.rollout.start import start_engine
from megarl.rollout.weight_check import WeightCheck, alarm

REPORT_SECONDS = 0.5  # between signs of progress, while nothing finishes
_BYSTANDER_SECONDS = 5


class Server:
    def __init__(self, setup: Setup, world: World, channel: Connection) -> None:
        if card_name(world.device) in setup.taken:
            raise InputError(
                "Ray gave a replica a GPU that a trainer rank is on. Start the ranks with "
                "--ray auto, or keep their GPUs out of the cluster in RAY_ADDRESS."
            )
        self._world, self._channel = world, channel
        self._engine = start_engine(setup.config, setup.spec, setup.backend, world)
        self._runner = Runner(self._engine, setup.config.rollout.keep_kv_cache)
        self._inbox = queue.SimpleQueue[Command]()
        self._link: Link | None = None

    def serve(self) -> NoReturn:
        """Requests come only once it has weights."""
        self._world.barrier()
        if first := self._world.rank == 0:
            threading.Thread(target=self._read, daemon=True).start()
            self._channel.send(Report())
        due = 0.0
        while True:
            for command in self._world.gather(self._commands() if first else [])[0]:
                if isinstance(command, Load):
                    self._load(command)
                else:
                    self._runner.add(command)
            if self._runner:
                finished = self._runner.step()
                if first and (finished or time.monotonic() > due):
                    self._channel.send(Report(finished))
                    due = time.monotonic() + REPORT_SECONDS

    def _read(self) -> None:
        try:
            while True:
                self._inbox.put(self._channel.recv())
        finally:
            os._exit(1)  # its actor is gone

    def _commands(self) -> list[Command]:
        commands = [] if self._runner else [self._inbox.get()]
        while not self._inbox.empty():
            commands.append(self._inbox.get())
        return commands

    def _load(self, load: Load) -> None:
        self._runner.pause()
        if self._link is None:
            self._link = Link(load.address, 1 + self._world.rank, self._world.device)
            self._link.connect()
        check = WeightCheck(self._engine, load.version)
        self._engine.load_weights(check.watch(self._link.receive()))
        self._runner.resume(load.version)
        self._link.meet()
        wrong = max(self._world.gather(check.wrong))
        if wrong and self._world.rank == 0:
            self._channel.send(Report(warning=alarm(load.version, wrong)))


def main() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    channel = Connection(int(sys.argv[1]))
    setup: Setup = channel.recv()
    # A private Ray has passed on the trainer's launcher. A world of one needs no rendezvous.
    for name in ("TORCHELASTIC_USE_AGENT_STORE", *["WORLD_SIZE"] * (setup.config.rollout.tp == 1)):
        os.environ.pop(name, None)
    try:
        with join_world(setup.config.run) as world:
            Server(setup, world, channel).serve()
    except Exception as error:
        if lost_a_rank(error.__context__ or error):
            time.sleep(_BYSTANDER_SECONDS)  # so that the cause is heard first
        known = isinstance(error, InputError | RunError)
        channel.send(Report(error=error if known else RunError(traceback.format_exc())))
        os._exit(1)  # NCCL can hang on its way out


if __name__ == "__main__":
    main()
