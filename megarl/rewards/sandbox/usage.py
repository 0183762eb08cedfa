"""What a running program holds, and taking it all away."""

import os
from _signal import SIGKILL  # type: ignore[import-not-found]

_PAGE = os.sysconf("SC_PAGE_SIZE")
_STATE, _PARENT, _THREADS, _RESIDENT = 0, 1, 17, 21


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def members(group: int) -> list[int]:
    return [pid for pid in pids() if group_of(pid) == group]


def _stat(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def tasks_and_memory(processes: list[int]) -> tuple[int, int]:
    stats = [stat for stat in map(_stat, processes) if stat]
    return sum(int(s[_THREADS]) for s in stats), sum(int(s[_RESIDENT]) for s in stats) * _PAGE


def is_busy(task: int) -> bool:
    return _stat(task)[_STATE : _STATE + 1] in ([b"R"], [b"D"])


def holds_more_than(folder: str, limit: int) -> bool:
    folders = [folder]
    while folders and limit >= 0:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    try:
                        limit -= max(entry.stat(follow_symlinks=False).st_size, 4096)
                    except FileNotFoundError:
                        continue
                    if limit < 0:
                        break
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # unreadable or too deep: it could hide any amount
            return True
    return limit < 0


def kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, SIGKILL)
    except ProcessLookupError:
        pass


def end_all(leader: int) -> int:
    """Kills and reaps every descendant of this subreaper. Returns the leader's exit status."""
    kill(-leader)
    kill(leader)
    status = os.waitpid(leader, 0)[1]
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:  # without a filter, they may have left the group
                for pid in pids():
                    if _stat(pid)[_PARENT : _PARENT + 1] == [b"%d" % os.getpid()]:
                        kill(pid)
    except ChildProcessError:
        return os.waitstatus_to_exitcode(status)


def empty(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.path)
    if os.listdir(folder):  # these cope with any depth and any modes, unlike shutil.rmtree
        os.spawnlp(os.P_WAIT, "chmod", "chmod", "-Rf", "u+rwx", folder)
        os.spawnlp(os.P_WAIT, "find", "find", folder, "-mindepth", "1", "-delete")
        if os.listdir(folder):
            raise OSError(f"{folder} can't be emptied")
