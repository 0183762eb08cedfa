"""A trainer rank's own requests, on their way to split replicas and back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from megarl.cluster.mailbox import Address, Mailbox
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.rollout.fleet import Roster
from megarl.rollout.remote.messages import Cancel, Finished, Generate


class _Sent(NamedTuple):
    """An unfinished request."""

    request: Request
    replica: int  # that it is meant for
    address: Address | None  # of the one that has it. None while no replica is live


class Courier:
    """Sends requests straight to the replicas, and again if theirs is lost. One thread calls it."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._roster: Roster = []
        self._live: list[Address] = []
        self._sent: dict[Key, _Sent] = {}

    def follow(self, roster: Roster) -> None:
        """Takes note of the live replicas, and gives them the requests of the others."""
        live = set(filter(None, roster))
        for address in set(self._live) - live:
            self._mailbox.forget(address)
        self._roster = roster
        self._live = list(filter(None, roster))
        lost = [sent for sent in self._sent.values() if sent.address not in live]
        self.submit((sent.request, sent.replica) for sent in lost)

    def submit(self, requests: Iterable[tuple[Request, int]], together: int = 0) -> None:
        """Sends each request to its replica. `together` is as for `Fleet.submit`."""
        by_address = defaultdict[Address, list[Request]](list)
        for request, replica in requests:
            address = self._roster[replica]
            if address is None and self._live:
                address = self._live[request.key.group % len(self._live)]
            self._sent[request.key] = _Sent(request, replica, address)
            if address:
                by_address[address].append(request)
        for address, own in by_address.items():
            self._mailbox.send(address, Generate(own, self._mailbox.address, together))

    def cancel(self, keys: Sequence[Key]) -> None:
        """Ends those of the requests that a replica has. `poll` still returns them."""
        for key in keys:
            if key in self._sent and (address := self._sent[key].address):
                self._mailbox.send(address, Cancel([key]))

    def poll(self) -> list[Sample]:
        """Returns the samples that have finished since the last call."""
        samples = []
        message: Finished
        for message in self._mailbox.receive():
            for sample in message.samples:
                sent = self._sent.get(sample.key)
                if sent and sent.address == message.replica:  # or it has started again elsewhere
                    del self._sent[sample.key]
                    samples.append(sample)
        return samples
