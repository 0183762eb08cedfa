"""Measuring a program's processes and files, and removing them."""

import os
from _signal import SIGKILL  # type: ignore[import-not-found]

_PAGE = os.sysconf("SC_PAGE_SIZE")
_MIN_ENTRY_BYTES = 4096  # what a file or folder counts for, however small

# Indices into what `_stat` returns.
_STATE = 0
_PARENT = 1
_THREADS = 17
_RESIDENT_PAGES = 21


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def members(group: int) -> list[int]:
    """The processes of a process group."""
    return [pid for pid in pids() if group_of(pid) == group]


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name. Empty if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def tasks_and_memory(processes: list[int]) -> tuple[int, int]:
    """The threads of these processes, and their resident bytes."""
    stats = [stat for stat in map(_stat, processes) if stat]
    threads = sum(int(stat[_THREADS]) for stat in stats)
    pages = sum(int(stat[_RESIDENT_PAGES]) for stat in stats)
    return threads, pages * _PAGE


def is_busy(task: int) -> bool:
    """Whether a thread is running, or inside a call that can't be interrupted."""
    stat = _stat(task)
    return bool(stat) and stat[_STATE] in (b"R", b"D")


def _is_own_child(pid: int) -> bool:
    stat = _stat(pid)
    return bool(stat) and int(stat[_PARENT]) == os.getpid()


def holds_more_than(folder: str, limit: int) -> bool:
    """Whether a folder's files take more than `limit` bytes. They may change meanwhile."""
    total = 0
    folders = [folder]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    try:
                        size = entry.stat(follow_symlinks=False).st_size
                    except FileNotFoundError:
                        continue
                    total += max(size, _MIN_ENTRY_BYTES)
                    if total > limit:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # unreadable or too deep: it could hide any amount
            return True
    return False


def kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, SIGKILL)
    except ProcessLookupError:
        pass


def end_all(leader: int) -> int:
    """Kills and reaps every descendant of this subreaper. Returns the leader's exit status."""
    kill(-leader)
    kill(leader)
    _, status = os.waitpid(leader, 0)
    try:
        while True:
            reaped, _ = os.waitpid(-1, os.WNOHANG)
            if not reaped:  # without a filter, they may have left the group
                for pid in filter(_is_own_child, pids()):
                    kill(pid)
    except ChildProcessError:
        return os.waitstatus_to_exitcode(status)


def empty(folder: str) -> None:
    """Removes all that a folder holds."""
    for entry in list(os.scandir(folder)):
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.path)
    if os.listdir(folder):  # these cope with any depth and any modes, unlike shutil.rmtree
        os.spawnlp(os.P_WAIT, "chmod", "chmod", "-Rf", "u+rwx", folder)
        os.spawnlp(os.P_WAIT, "find", "find", folder, "-mindepth", "1", "-delete")
        if os.listdir(folder):
            raise OSError(f"{folder} can't be emptied")
