"""Before anything loads: the ranks are one job, and the run directory is theirs alone."""

import errno
import fcntl
import importlib.metadata
import os
import platform
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from megarl import __version__
from megarl.cluster.clock import awake_time
from megarl.cluster.status import restarted
from megarl.cluster.world import World
from megarl.errors import InputError, RunError

LOCK_SECONDS = 10.0  # for the ranks of a killed attempt to go
LEASE_SECONDS = 180.0  # after a restart: NFS keeps a dead node's lock for a while
SHARE_SECONDS = 70.0  # NFS remembers for a minute that a file was absent
_LIBRARIES = ("torch", "megatron-core", "vllm", "transformers", "transformer-engine", "triton")


def check_agreement(world: World, settings: Mapping[str, object]) -> None:
    own = {"megarl": __version__, "Python": platform.python_version().rpartition(".")[0]}
    own |= {name: _version(name) for name in _LIBRARIES} | {"the device": world.device.type}
    ranks = world.gather((socket.gethostname(), {**own, **settings}))
    for rank, (host, facts) in enumerate(ranks):
        for name, first in ranks[0][1].items():
            if facts.get(name) != first:
                raise InputError(
                    f"The ranks disagree on {name}: rank 0 on {ranks[0][0]} has {first}, and rank "
                    f"{rank} on {host} has {facts.get(name)}. Start every node with the same "
                    "command, files and installation."
                )


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def check_gpus_connect(world: World) -> None:
    """The host's messages have passed by now, but NCCL finds its own way."""
    if world.size == 1 or world.device.type != "cuda":
        return
    world.pulse.enter("the check of NCCL's connections")
    group = dist.new_group(backend="nccl")
    try:
        dist.all_reduce(count := torch.ones(1, device=world.device), group=group)
        count.item()
    except dist.DistError as error:
        raise RunError(
            f"rank {world.rank} can't reach the others over NCCL: {error}\nName the network in "
            "NCCL_SOCKET_IFNAME (and NCCL_IB_HCA); NCCL_DEBUG=INFO shows what it tried."
        ) from None
    dist.destroy_process_group(group)  # its buffers would stay for the whole run


@contextmanager
def claim(world: World, folder: Path, shared: bool) -> Iterator[list[str]]:
    """Holds the directory's lock, which ends with rank 0. Yields warnings."""
    lock, notes = folder / ".lock", list[str]()
    with ExitStack() as stack:

        def take() -> str:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                notes.extend(_lock(descriptor, lock))
                name = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"
                os.pwrite(descriptor, name.ljust(128).encode(), 0)  # in place, for a full disk
                os.fsync(descriptor)
            except OSError as error:
                raise InputError(f"run.dir: {error}. Make room, or name another.") from None
            return name

        owner = world.from_first(take)
        if shared:
            blind = world.gather(None if _sees(lock, owner) else socket.gethostname())
            if hosts := sorted(set(filter(None, blind))):
                raise InputError(
                    f"run.dir: {folder} is not the same folder on {', '.join(hosts)} as on rank 0, "
                    "and all ranks write checkpoints there. Name one on a shared file system."
                )
        yield notes


def _lock(descriptor: int, path: Path) -> Iterator[str]:
    deadline = awake_time() + (LEASE_SECONDS if restarted() else LOCK_SECONDS)
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                yield f"{path.parent} has no locks ({error.strerror}): never start two runs in it"
                return None
        if awake_time() > deadline:
            raise (RunError if restarted() else InputError)(
                f"run.dir: {path.parent} is in use by {path.read_text(errors='replace').strip()}. "
                "Stop that run, or name another directory."
            )
        time.sleep(0.2)


def _sees(lock: Path, owner: str) -> bool:
    deadline = awake_time() + SHARE_SECONDS
    while awake_time() < deadline:
        with suppress(OSError):
            if lock.read_text(errors="replace").strip() == owner:
                return True
        time.sleep(0.2)
    return False
