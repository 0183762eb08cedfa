"""Messages between any two processes of a job, which need no collective and never block."""

import asyncio
import hmac
import ipaddress
import pickle
import queue
import secrets
import socket
import struct
import threading
from collections import deque
from contextlib import closing, suppress
from typing import Any, NamedTuple

from megarl.cluster.clock import awake_time
from megarl.cluster.world import World
from megarl.errors import RunError

# A peer that can't be reached is an error after so long. By then a dead one has been forgotten.
PATIENCE_SECONDS = 120.0
_RETRY_SECONDS = 0.2
_SILENCE_SECONDS = 15  # after which a connection counts as broken
_SECRET_BYTES = 32
_NAME_BYTES = 16  # of an outbox
_HEADER = struct.Struct("!QQ")  # a message's number in its outbox, and its length
_RECEIPT = b"."  # for each message, in order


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

    Messages to one address arrive once each and in order, even if a connection breaks.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        # Not a SimpleQueue, whose `get` can miss its timeout for ever after a signal.
        self._inbox = queue.Queue[bytes]()
        self._outboxes: dict[Address, _Outbox] = {}  # which only the loop's thread changes
        self._arrived: dict[bytes, int] = {}  # messages, by the name of a peer's outbox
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
        for outbox in list(self._outboxes.values()):
            outbox.check()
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
            name = await reader.readexactly(_NAME_BYTES)
            while True:
                number, length = _HEADER.unpack(await reader.readexactly(_HEADER.size))
                data = await reader.readexactly(length)
                if number >= self._arrived.get(name, 0):  # or its receipt was lost
                    self._arrived[name] = number + 1
                    self._inbox.put(data)
                if not writer.is_closing():
                    writer.write(_RECEIPT)

    def _queue(self, address: Address, data: bytes) -> None:
        if address not in self._outboxes:
            self._outboxes[address] = _Outbox(address, self.network.secret)
        self._outboxes[address].put(data)

    def _drop(self, address: Address) -> None:
        if address in self._outboxes:
            self._outboxes.pop(address).task.cancel()


class _Outbox:
    """The messages for one address. Each stays until its receipt, and goes again after a break."""

    def __init__(self, address: Address, secret: bytes) -> None:
        self._address = address
        self._greeting = secret + secrets.token_bytes(_NAME_BYTES)
        self._arrived = 0
        self._waiting = deque[bytes]()  # the messages after those, with their headers
        self._has_messages = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._failure: tuple[float, str] | None = None  # the first since a receipt, with its time
        self.task = asyncio.create_task(self._deliver())

    def put(self, data: bytes) -> None:
        number = self._arrived + len(self._waiting)
        self._waiting.append(_HEADER.pack(number, len(data)) + data)
        self._has_messages.set()
        if self._writer and not self._writer.is_closing():
            self._writer.write(self._waiting[-1])

    def check(self) -> None:
        """Raises if its messages have failed to arrive for too long. Any thread may call it."""
        failure = self._failure
        if failure and awake_time() - failure[0] > PATIENCE_SECONDS:
            host, port = self._address
            raise RunError(
                f"{socket.gethostname()} can't send to port {port} of {host} ({failure[1]}). In a "
                "split run, all nodes must reach each other's ports on MASTER_ADDR's network."
            )

    async def _deliver(self) -> None:
        while True:
            await self._has_messages.wait()
            try:
                await self._connect_and_send()
            except (OSError, EOFError) as error:
                if self._waiting and not self._failure:
                    self._failure = awake_time(), getattr(error, "strerror", None) or "no answer"
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect_and_send(self) -> None:
        """Sends all that waits, and then reads receipts until the connection breaks."""
        async with asyncio.timeout(_SILENCE_SECONDS):
            reader, self._writer = await asyncio.open_connection(*self._address)
        try:
            _limit_silence(self._writer.get_extra_info("socket"))
            self._writer.writelines([self._greeting, *self._waiting])
            while True:
                await reader.readexactly(len(_RECEIPT))
                self._take_receipt()
        finally:
            self._writer.transport.abort()

    def _take_receipt(self) -> None:
        self._failure = None
        self._waiting.popleft()
        self._arrived += 1
        if not self._waiting:
            self._has_messages.clear()


def _limit_silence(connection: socket.socket) -> None:
    """Has the kernel end a connection whose packets vanish, which it would retry for 15 minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SILENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS)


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
