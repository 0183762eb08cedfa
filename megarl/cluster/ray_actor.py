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
from typing import NamedTuple

import psutil
import ray

from megarl.cluster.launch import signal_rank, start_rank
from megarl.cluster.local import LOOPBACK, free_port

_WAIT_SECONDS = 0.2
_RECEIVE_SECONDS = 1.0
_READ_BYTES = 1 << 20  # more than a pipe holds


@dataclass(frozen=True)
class Location:
    """Where Ray has put an actor."""

    node: str
    ip: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it on that node; empty without one
    free_port: str
    has_folder: bool  # whether the job's working directory exists there


class RankOutput(NamedTuple):
    """What a rank has printed since it was last asked, and its exit status once it has one."""

    status: int | None
    stdout: bytes
    stderr: bytes


class RankActor:
    """Runs one rank, and passes on its output, its exit status and signals to it."""

    def __init__(self, heeded: Sequence[int] = ()) -> None:
        """The rank doesn't ignore the `heeded` signals, even if Ray was started under nohup."""
        self._heeded = heeded
        self._unsent: dict[int, bytes] = {}  # an unfinished line of each pipe: stdout, then stderr

    def locate(self, folder: str) -> Location:
        return Location(
            node=ray.get_runtime_context().get_node_id(),
            ip=ray.util.get_node_ip_address(),
            gpu="".join(map(str, ray.get_gpu_ids())),
            free_port=free_port(),
            has_folder=os.path.isdir(folder),
        )

    def start(
        self,
        arguments: Sequence[str],
        variables: dict[str, str],
        folder: str,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Runs `python ARGUMENTS` in `folder`."""
        inherited = dict(os.environ)
        inherited.pop("OMP_NUM_THREADS", None)  # Ray set it by the CPUs that this actor reserved
        environment = _network_variables(ray.util.get_node_ip_address()) | inherited | variables
        # The write ends stay open here, so a pipe is ready only when it holds something.
        stdout_reader, stdout_writer = os.pipe()
        stderr_reader, stderr_writer = os.pipe()
        self._process = start_rank(
            arguments,
            environment,
            self._heeded,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout_writer,
            stderr=stderr_writer,
            pass_fds=pass_fds,
        )
        self._unsent = {stdout_reader: b"", stderr_reader: b""}

    def poll(self, seconds: float = _WAIT_SECONDS) -> RankOutput:
        """Waits a moment for output. It returns whole lines, so that ranks' lines don't mix."""
        status = self._process.poll()
        is_running = status is None
        ready, _, _ = select.select(list(self._unsent), [], [], seconds if is_running else 0)
        texts = []
        for pipe, text in self._unsent.items():
            if pipe in ready:
                text += os.read(pipe, _READ_BYTES)
            end = _end_of_whole_lines(text) if is_running else len(text)
            texts.append(text[:end])
            self._unsent[pipe] = text[end:]
        return RankOutput(status, *texts)

    def send_signal(self, number: int) -> None:
        signal_rank(self._process, number)


class ServerActor(RankActor):
    """A `RankActor` whose rank has a channel for messages, which pass through unread."""

    def serve(
        self, arguments: Sequence[str], variables: dict[str, str], folder: str, hello: bytes
    ) -> None:
        """Runs `python ARGUMENTS CHANNEL`, and sends it `hello`."""
        self._send_lock = threading.Lock()
        self._channel, rank_end = Pipe()
        with rank_end:
            descriptor = rank_end.fileno()
            self.start([*arguments, str(descriptor)], variables, folder, pass_fds=[descriptor])
        self.send(hello)

    def send(self, message: bytes) -> None:
        with self._send_lock, contextlib.suppress(OSError):  # `receive` reports the rank's end
            self._channel.send_bytes(message)

    def receive(self) -> tuple[RankOutput, list[bytes]]:
        """Waits a moment for output or messages, and returns both."""
        select.select([self._channel.fileno(), *self._unsent], [], [], _RECEIVE_SECONDS)
        output = self.poll(0)
        messages = []
        try:
            while self._channel.poll():
                messages.append(self._channel.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_WAIT_SECONDS)
        return output, messages


def _end_of_whole_lines(text: bytes) -> int:
    return max(text.rfind(b"\n"), text.rfind(b"\r")) + 1


def _network_variables(ip: str) -> dict[str, str]:
    """Names the interface that has `ip`. Gloo would go by the host's name, often loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            variables = {"GLOO_SOCKET_IFNAME": interface, "VLLM_HOST_IP": ip}
            if ipaddress.ip_address(ip).is_loopback:
                variables |= LOOPBACK
            return variables
    return {}
