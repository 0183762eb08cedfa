"""Messages between any two processes of a job, which need no collective and never block."""

import asyncio
import hmac
import ipaddress
import pickle
import queue
import secrets
import socket
import threading
from contextlib import closing, suppress
from typing import Any, NamedTuple

from megarl.cluster.clock import awake_time
from megarl.cluster.world import World
from megarl.errors import RunError

# A broken connection is an error only after so long. By then a dead peer has been forgotten.
PATIENCE_SECONDS = 120.0
_SECRET_BYTES = 32
_LENGTH_BYTES = 8


class Address(NamedTuple):
    """Where a mailbox listens."""

    host: str
    port: int


class Network(NamedTuple):
    """What a job's mailboxes have in common."""

    first_host: str  # each listens on its interface that leads there
    secret: bytes  # without which a connection is closed unread


class Mailbox:
    """A process's inbox, and its connections to others. Any thread may call it.

    Messages to one address arrive in the order in which they were sent.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._inbox = queue.SimpleQueue[bytes]()
        self._outboxes: dict[Address, asyncio.Queue[bytes]] = {}  # for the loop's thread alone
        self._tasks: dict[Address, asyncio.Task[None]] = {}  # the same
        self._failures: dict[Address, tuple[float, OSError]] = {}  # each with its time
        listener, self.address = _listen(network.first_host)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=(listener,), name="mailbox", daemon=True
        )
        self._thread.start()

    def send(self, address: Address, message: object) -> None:
        data = pickle.dumps(message)
        if address == self.address:
            self._inbox.put(data)
        else:
            self._loop.call_soon_threadsafe(self._queue, address, data)

    def receive(self, seconds: float = 0) -> list[Any]:
        """The messages so far. With none, it first waits up to so long for one."""
        for (host, port), (since, error) in self._failures.copy().items():
            if awake_time() - since > PATIENCE_SECONDS:
                raise RunError(
                    f"{socket.gethostname()} can't send to port {port} of {host} ({error}). In a "
                    "split run, all nodes must reach each other's ports on MASTER_ADDR's network."
                )
        messages = []
        with suppress(queue.Empty):
            messages.append(self._inbox.get(timeout=seconds))
            while True:
                messages.append(self._inbox.get_nowait())
        return [pickle.loads(data) for data in messages]

    def forget(self, address: Address) -> None:
        """Drops the connection to a process that is gone, with all that is unsent."""
        self._loop.call_soon_threadsafe(self._drop, address)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._read, sock=listener, backlog=socket.SOMAXCONN)
        await self._closing.wait()
        server.close()

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Takes one peer's messages, until either side closes."""
        with closing(writer), suppress(EOFError, OSError, asyncio.CancelledError):
            secret = await reader.readexactly(_SECRET_BYTES)
            if not hmac.compare_digest(secret, self.network.secret):
                return
            while True:
                length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                self._inbox.put(await reader.readexactly(length))

    def _queue(self, address: Address, data: bytes) -> None:
        if address not in self._outboxes:
            self._outboxes[address] = outbox = asyncio.Queue[bytes]()
            self._tasks[address] = self._loop.create_task(self._write(address, outbox))
        self._outboxes[address].put_nowait(data)

    async def _write(self, address: Address, outbox: asyncio.Queue[bytes]) -> None:
        try:
            _, writer = await asyncio.open_connection(*address)
            with closing(writer):
                writer.write(self.network.secret)
                while True:
                    data = await outbox.get()
                    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)
                    await writer.drain()
        except OSError as error:
            self._failures[address] = awake_time(), error

    def _drop(self, address: Address) -> None:
        if address in self._outboxes:
            del self._outboxes[address]
            self._tasks.pop(address).cancel()
            self._failures.pop(address, None)


def open_mailbox(world: World, first_host: str) -> Mailbox:
    """This rank's mailbox, on a network that has a new secret. All ranks call it."""
    secret = world.from_first(lambda: secrets.token_bytes(_SECRET_BYTES))
    return Mailbox(Network(first_host, secret))


def _listen(first_host: str) -> tuple[socket.socket, Address]:
    """Listens on a free port of the interface that leads to `first_host`."""
    family, kind, _, _, target = socket.getaddrinfo(first_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which looks up the route, and sends nothing
        interface = host = probe.getsockname()[0]
    if ipaddress.ip_address(host).is_loopback and first_host != target[0]:
        # This node's own name means loopback here, and its real address elsewhere.
        interface, host = "", first_host
    listener = socket.create_server((interface, 0), family=family, backlog=socket.SOMAXCONN)
    return listener, Address(host, listener.getsockname()[1])
