"""A launcher in a process of its own, over ranks that only idle."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

IDLE_RANK = str(Path(__file__).with_name("idle_rank.py"))


@contextlib.contextmanager
def launched(code, *parts, **options):
    """`code` launches `arguments`. Yields it with the ranks' greetings. No rank may outlive it."""
    start = "import sys, signal; signal.signal(2, signal.default_int_handler)"
    start += "\narguments, count = sys.argv[1:], len(sys.argv) - 2\n"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-c", start + code, IDLE_RANK, *parts]
    with subprocess.Popen(command, **pipes, **options) as launcher:
        try:
            lines = [launcher.stdout.readline() for _ in parts]
            assert all(lines), launcher.stderr.read().decode()
            ranks = sorted(map(json.loads, lines), key=lambda rank: int(rank["RANK"]))
            processes = [pid for rank in ranks for pid in rank["pids"]]
            yield launcher, ranks
            assert survivors(processes) == []
        finally:
            launcher.kill()


def outcome(launcher):
    out, err = launcher.communicate(timeout=90)
    return launcher.returncode, out.count(b"saved"), err.decode("latin-1")


def survivors(pids, seconds=60):
    deadline = time.monotonic() + seconds
    while (pids := list(filter(_lives, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pids


def _lives(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
