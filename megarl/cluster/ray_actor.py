"""The Ray actors that hold a rank's GPU, and run the rank as an ordinary process."""

import contextlib
import ipaddress
import os
import select
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe

import psutil
import ray

from megarl.cluster.launch import signal_rank, start_rank
from megarl.cluster.local import LOOPBACK, free_port

_WAIT_SECONDS = 0.2
_READ_BYTES = 1 << 20  # more than a pipe holds


@dataclass(frozen=True)
class Seat:
    node: str
    ip: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it on that node; empty without one
    free_port: str
    has_folder: bool


class RankActor:
    """Runs one rank, and passes on its output, its exit status and signals to it."""

    def __init__(self, heeded: Sequence[int] = ()) -> None:
        """The rank doesn't ignore the `heeded` signals, even if Ray was started under nohup."""
        self.heeded = heeded

    def seat(self, folder: str) -> Seat:
        node, ip = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        gpu = "".join(map(str, ray.get_gpu_ids()))
        return Seat(node, ip, gpu, free_port(), os.path.isdir(folder))

    def start(
        self, arguments: Sequence[str], variables: dict[str, str], folder: str, *kept: int
    ) -> None:
        # Ray set the count of threads by the CPUs that this actor reserved.
        inherited = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        env = _network(ray.util.get_node_ip_address()) | inherited | variables
        pipes = [os.pipe(), os.pipe()]
        (_, out), (_, err) = pipes
        self.process = start_rank(
            arguments,
            env,
            self.heeded,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            pass_fds=kept,
        )
        # The write ends stay open here, so a pipe is ready only when it holds something.
        self.unsent = {reader: b"" for reader, _ in pipes}

    def poll(self, seconds: float = _WAIT_SECONDS) -> tuple[int | None, list[bytes]]:
        """The exit status, and new output and errors. Whole lines, so that ranks don't mix."""
        code = self.process.poll()
        ready, _, _ = select.select(list(self.unsent), [], [], seconds * (code is None))
        texts = []
        for pipe, text in self.unsent.items():
            text += os.read(pipe, _READ_BYTES) if pipe in ready else b""
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if code is None else len(text)
            texts.append(text[:end])
            self.unsent[pipe] = text[end:]
        return code, texts

    def send(self, number: int) -> None:
        signal_rank(self.process, number)


class ServerActor(RankActor):
    """Its rank has a channel for messages, which pass through unread."""

    def serve(
        self, arguments: Sequence[str], variables: dict[str, str], folder: str, hello: bytes
    ) -> None:
        (self.channel, theirs), self.telling = Pipe(), threading.Lock()
        with theirs:
            self.start([*arguments, str(theirs.fileno())], variables, folder, theirs.fileno())
        self.tell(hello)

    def tell(self, message: bytes) -> None:
        with self.telling, contextlib.suppress(OSError):  # `listen` reports its end
            self.channel.send_bytes(message)

    def listen(self) -> tuple[int | None, list[bytes], list[bytes]]:
        """As `poll`, and then the messages."""
        select.select([self.channel.fileno(), *self.unsent], [], [], 5 * _WAIT_SECONDS)
        (code, texts), messages = self.poll(0), []
        try:
            while self.channel.poll():
                messages.append(self.channel.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_WAIT_SECONDS)
        return code, texts, messages


def _network(ip: str) -> dict[str, str]:
    """Gloo would go by the host's name, which on many nodes resolves to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            local = LOOPBACK if ipaddress.ip_address(ip).is_loopback else {}
            return {"GLOO_SOCKET_IFNAME": name, "VLLM_HOST_IP": ip} | local
    return {}
