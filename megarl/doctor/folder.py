"""The check that all nodes share a folder, can write to it, and see each other's locks."""

import fcntl
import os
import shutil
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megarl.doctor.findings import Report
from megarl.doctor.probe import Failure, Probe
from megarl.doctor.ranks import Ranks
from megarl.memory.hardware import GIB

LOW_DISK_BYTES = 10 * GIB


class _Claim(NamedTuple):
    """A new folder of rank 0's, with a locked file in it."""

    scratch: Path
    free_bytes: int


class _Visit(NamedTuple):
    """What a node has seen of rank 0's folder."""

    is_shared: bool
    sees_lock: bool = False


def check_folder(ranks: Ranks, report: Report, folder: Path) -> None:
    """Works in a folder with a new name, whose absence NFS can't have cached, and removes it."""
    report.summaries["folder"] = str(folder)
    with closing(Probe(partial(_claim, folder), ranks.seconds)) as holder:
        claim = holder.result()
        if isinstance(claim, Failure):
            _cannot_write(report, ranks.members[0].host, folder, claim)
            return
        check = partial(visit_folder, str(claim.scratch))
        visits = ranks.ask({member.rank: check for member in ranks.leaders})
    ranks.ask({0: partial(shutil.rmtree, claim.scratch)})

    first = ranks.members[0].host
    for rank, visit in visits.items():
        host = ranks.members[rank].host
        if isinstance(visit, Failure):
            _cannot_write(report, host, folder, visit)
        elif not visit.is_shared:
            text = f"its {folder} is not the folder that {first} has there"
            fix = "Mount one file system there on every node, or name a shared one with --dir."
            report.problem("folder", host, text, fix)
        elif not visit.sees_lock:
            text = f"it sees no locks in {folder}, so two runs could start in one directory"
            fix = "Mount NFS without nolock or local_lock, and Lustre with flock."
            report.warning("folder", host, text, fix)
    free = f"{claim.free_bytes / GIB:,.1f} GiB free"
    report.summaries["folder"] += f", {free}"
    if claim.free_bytes < LOW_DISK_BYTES:
        fix = "Make room for checkpoints; `megarl plan` gives their size."
        report.warning("folder", first, f"{folder} has only {free}", fix)


def _cannot_write(report: Report, host: str, folder: Path, failure: Failure) -> None:
    fix = "Check its mount, permissions and quota, or name another folder with --dir."
    report.problem("folder", host, f"it can't write to {folder}: {failure.reason}", fix)


def _claim(folder: Path) -> _Claim:
    """The lock lasts as long as this process."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    scratch = existing / f".megarl-doctor-{uuid.uuid4().hex}"
    scratch.mkdir()
    _is_locked(scratch / "lock", os.O_CREAT)
    return _Claim(scratch, shutil.disk_usage(scratch).free)


def visit_folder(path: str) -> _Visit:
    scratch = Path(path)
    if not (scratch / "lock").exists():
        return _Visit(is_shared=False)
    with open(scratch / uuid.uuid4().hex, "wb", buffering=0) as file:
        file.write(b"megarl")
        os.fsync(file.fileno())
    return _Visit(is_shared=True, sees_lock=_is_locked(scratch / "lock"))


def _is_locked(path: Path, flags: int = 0) -> bool:
    """Whether another process has the file's lock. If not, this one takes it where it can."""
    descriptor = os.open(path, os.O_RDWR | flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # the file system has no locks
        pass
    return False
