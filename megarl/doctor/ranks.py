"""Rank 0 hands checks to the other ranks through the launcher's store.

No message depends on a collective, so a rank that falls silent is named and left out.
"""

import itertools
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from megarl.cluster.store import serve_store
from megarl.doctor.messages import Check, Order, read_answer, read_order, write_answer
from megarl.doctor.probe import Failure, Probe
from megarl.errors import RunError

T = TypeVar("T")
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0  # beyond a check's own limit, for its rank to say so
_PATIENCE = 4  # times a check's limit, that a rank waits for rank 0


class Member(NamedTuple):
    """A rank, and where it runs."""

    rank: int
    local_rank: int
    host: str

    @property
    def node(self) -> int:
        """Its node's first rank. Containers may share a host name."""
        return self.rank - self.local_rank


def connect(seconds: float, serve: bool = False) -> dist.Store:
    """The store that torchrun's variables name. With `serve`, this process may have to host it."""
    if "WORLD_SIZE" not in os.environ:
        return dist.HashStore()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=seconds)
    if serve and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        store = serve_store(host, timeout, port)
    else:
        store = dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
    return dist.PrefixStore(f"doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def own_member() -> Member:
    rank = int(os.environ.get("RANK", 0))
    return Member(rank, int(os.environ.get("LOCAL_RANK", 0)), socket.gethostname())


class Ranks:
    """Rank 0's view of the job: who has come, and who still answers."""

    def __init__(self, size: int, seconds: float) -> None:
        """Waits `seconds` for the other ranks."""
        self.size = size
        self.seconds = seconds
        self._store = _in_time(partial(connect, seconds, serve=True), seconds)
        self._round = 0
        self.members: dict[int, Member] = {0: own_member()}
        for rank, answer in self._collect(list(range(1, size)), seconds).items():
            member = read_answer(answer, own_member)
            if not isinstance(member, Failure):
                self.members[rank] = member
        self.silent: set[int] = set()  # they came, and then stopped answering

    @property
    def living(self) -> list[Member]:
        return [self.members[rank] for rank in sorted(self.members) if rank not in self.silent]

    @property
    def leaders(self) -> list[Member]:
        """One living rank of each node."""
        nodes = itertools.groupby(self.living, lambda member: member.node)
        return [next(members) for _, members in nodes]

    def ask(
        self, checks: "Mapping[int, partial[T]]", seconds: float | None = None
    ) -> dict[int, T | Failure]:
        """Runs a check on each of some ranks at once. One that falls silent has no result.

        It must be one that `follow` offers, with positional arguments.
        """
        seconds = seconds or self.seconds
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        others = [member.rank for member in self.living[1:]]
        self._send({rank: Order.of(checks.get(rank), seconds) for rank in others})
        with closing(Probe[Any](checks.get(0, bool), seconds)) as probe:
            results = {0: probe.result()}
            answers = self._collect(others, max(deadline - time.monotonic(), _GRACE_SECONDS))
        self.silent |= set(others) - set(answers)
        for rank in checks.keys() & answers.keys():
            results[rank] = read_answer(answers[rank], checks[rank].func)
        return {rank: results[rank] for rank in checks if rank in results}

    def dismiss(self, status: int) -> None:
        """Has the other ranks exit, and keeps the store up until they have heard."""
        others = [member.rank for member in self.living[1:]]
        self._send(dict.fromkeys(others, status))
        self._collect(others, _GRACE_SECONDS)

    def _send(self, messages: Mapping[int, Order | int]) -> None:
        self._round += 1

        def send() -> None:
            for rank, message in messages.items():
                self._store.set(f"to/{rank}/{self._round}", json.dumps(message))

        _in_time(send, self.seconds)

    def _collect(self, ranks: list[int], seconds: float) -> dict[int, bytes]:
        """This round's answers, of the ranks that give theirs in time."""
        keys = {rank: f"from/{rank}/{self._round}" for rank in ranks}

        def collect() -> dict[int, bytes]:
            deadline = time.monotonic() + seconds
            answers: dict[int, bytes] = {}
            while len(answers) < len(keys) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                for rank, key in keys.items():
                    if rank not in answers and self._store.check([key]):
                        answers[rank] = self._store.get(key)
            return answers

        return _in_time(collect, seconds + self.seconds)


def follow(offered: Sequence[Check], seconds: float) -> int:
    """On a rank other than 0: runs these checks as it is told to. Returns the exit status."""
    member = own_member()
    patience = _PATIENCE * seconds + _GRACE_SECONDS
    store = _in_time(partial(connect, patience), patience)

    def answer(round_: int, result: object) -> None:
        store.set(f"from/{member.rank}/{round_}", write_answer(result))

    def next_message(round_: int, result: object) -> Order | int:
        answer(round_, result)
        return read_order(store.get(f"to/{member.rank}/{round_ + 1}"))

    round_ = 0
    message = _in_time(partial(next_message, round_, member), patience)
    while not isinstance(message, int):
        round_ += 1
        # It stays open until the next message: its peers in a collective may not have finished.
        with closing(Probe(partial(message.run, offered), message.seconds)) as probe:
            message = _in_time(partial(next_message, round_, probe.result()), patience)
    _in_time(partial(answer, round_ + 1, None), patience)
    return message


def _in_time(call: Callable[[], T], seconds: float) -> T:
    """Calls the store on a thread, because its own time limit doesn't cover a frozen host."""
    outcomes = queue.Queue[T | Exception]()

    def run() -> None:
        try:
            outcomes.put(call())
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        outcome = TimeoutError(f"no answer in {seconds:.3g} s")
    if not isinstance(outcome, Exception):
        return outcome
    member = own_member()
    where = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    reason = str(outcome).partition("\n")[0]
    raise RunError(
        f"rank {member.rank} on {member.host} has no contact with rank 0 at {where} ({reason}). "
        "Check that rank 0 is up, that MASTER_ADDR is its address, and that the port is open. "
        "If this rank started late, raise --wait."
    )
