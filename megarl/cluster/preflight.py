"""Checks before anything loads: the ranks are one job, and the run directory is theirs alone."""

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
_RETRY_SECONDS = 0.2
_OWNER_BYTES = 128
_LIBRARIES = ("torch", "megatron-core", "vllm", "transformers", "transformer-engine", "triton")


def check_agreement(world: World, settings: Mapping[str, object]) -> None:
    """Refuses ranks that differ in their versions, their kind of device or these settings."""
    own_facts = {**versions(), "the device": world.device.type, **settings}
    ranks = world.gather((socket.gethostname(), own_facts))
    first_host, first_facts = ranks[0]
    for rank, (host, facts) in enumerate(ranks):
        for name, expected in first_facts.items():
            if facts.get(name) != expected:
                raise InputError(
                    f"The ranks disagree on {name}: rank 0 on {first_host} has {expected}, and "
                    f"rank {rank} on {host} has {facts.get(name)}. Start every node with the same "
                    "command, files and installation."
                )


def versions() -> dict[str, str]:
    """This node's version of each thing that all nodes must have alike, or "none"."""
    return {
        "megarl": __version__,
        "Python": platform.python_version().rpartition(".")[0],
        **{name: _version(name) for name in _LIBRARIES},
    }


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def check_gpus_connect(world: World) -> None:
    """Tries one all-reduce over NCCL, which may pick another network than gloo did."""
    if world.size == 1 or world.device.type != "cuda":
        return
    world.pulse.enter("the check of NCCL's connections")
    group = dist.new_group(backend="nccl")
    try:
        count = torch.ones(1, device=world.device)
        dist.all_reduce(count, group=group)
        count.item()  # waits for it
    except dist.DistError as error:
        raise RunError(
            f"rank {world.rank} can't reach the others over NCCL: {error}\nName the network in "
            "NCCL_SOCKET_IFNAME (and NCCL_IB_HCA); NCCL_DEBUG=INFO shows what it tried."
        ) from None
    dist.destroy_process_group(group)  # its buffers would stay for the whole run


@contextmanager
def claim(world: World, folder: Path, shared: bool) -> Iterator[list[str]]:
    """Locks the run directory for this job, and yields warnings. The lock ends with rank 0.

    If `shared`, it also checks that every rank sees the same directory.
    """
    lock_file = folder / ".lock"
    warnings: list[str] = []
    with ExitStack() as stack:

        def take_lock() -> str:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                warnings.extend(_lock(descriptor, lock_file))
                return _write_owner(descriptor)
            except OSError as error:
                raise InputError(f"run.dir: {error}. Make room, or name another.") from None

        owner = world.from_first(take_lock)
        if shared:
            _check_shared(world, lock_file, owner)
        yield warnings


def _lock(descriptor: int, path: Path) -> list[str]:
    """Waits for the lock. Returns a warning if the file system has none."""
    deadline = awake_time() + (LEASE_SECONDS if restarted() else LOCK_SECONDS)
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return []
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                reason = error.strerror
                return [f"{path.parent} has no locks ({reason}): never start two runs in it"]
        if awake_time() > deadline:
            error_type = RunError if restarted() else InputError
            raise error_type(
                f"run.dir: {path.parent} is in use by {_read_owner(path)}. "
                "Stop that run, or name another directory."
            )
        time.sleep(_RETRY_SECONDS)


def _write_owner(descriptor: int) -> str:
    """Writes a unique name for this process into the lock file, and returns it."""
    owner = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"
    os.pwrite(descriptor, owner.ljust(_OWNER_BYTES).encode(), 0)  # in place, for a full disk
    os.fsync(descriptor)
    return owner


def _read_owner(lock_file: Path) -> str:
    return lock_file.read_text(errors="replace").strip()


def _check_shared(world: World, lock_file: Path, owner: str) -> None:
    """Refuses a directory in which some rank can't read what rank 0 has written."""
    own_host = None if _wait_for_owner(lock_file, owner) else socket.gethostname()
    hosts = sorted({host for host in world.gather(own_host) if host})
    if hosts:
        raise InputError(
            f"run.dir: {lock_file.parent} is not the same folder on {', '.join(hosts)} as on "
            "rank 0, and all ranks write checkpoints there. Name one on a shared file system."
        )


def _wait_for_owner(lock_file: Path, owner: str) -> bool:
    """Whether the lock file comes to name `owner` in time."""
    deadline = awake_time() + SHARE_SECONDS
    while awake_time() < deadline:
        with suppress(OSError):
            if _read_owner(lock_file) == owner:
                return True
        time.sleep(_RETRY_SECONDS)
    return False
