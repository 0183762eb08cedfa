"""Ranks as processes with torchrun's variables, and the rules by which every launcher ends them."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from megarl.cluster.clock import awake_time
from megarl.cluster.leaving import show_cursor, tell
from megarl.cluster.local import LOOPBACK, free_port
from megarl.cluster.signals import STOP_STATUSES, SUPERVISED, Interrupts, handling, heeded_signals
from megarl.errors import InputError

LAST_WORDS_SECONDS = 5.0  # after one rank fails, for the others to print what they know
POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1

Codes = Sequence[int | None]  # each rank's exit status so far, as Popen gives it


def rank_count(nproc: int | None) -> int:
    """The ranks of this job, whether a launcher has started them or `nproc` is about to."""
    if "WORLD_SIZE" not in os.environ:
        return nproc or 1
    if nproc is not None:
        raise InputError("--nproc starts ranks itself. Under torchrun, leave it out.")
    return int(os.environ["WORLD_SIZE"])


def rank_variables(rank: int, count: int, local_rank: int, local_count: int) -> dict[str, str]:
    values = {"RANK": rank, "WORLD_SIZE": count}
    values |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_count}
    return {name: str(value) for name, value in values.items()}


def start_rank(
    arguments: Sequence[str], env: Mapping[str, str], heeded: Sequence[int] = (), **options: Any
) -> subprocess.Popen[bytes]:
    """`python ARGUMENTS`, which the kernel kills when the calling thread ends.

    It doesn't ignore the `heeded` signals, even if this process does.
    """
    threads = max(1, len(os.sched_getaffinity(0)) // int(env["LOCAL_WORLD_SIZE"]))
    parent = os.getpid()
    prctl = ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some

    env = {"OMP_NUM_THREADS": str(threads), SUPERVISED: "1", **env}
    return subprocess.Popen([sys.executable, *arguments], env=env, preexec_fn=tie, **options)


def signal_rank(process: subprocess.Popen[bytes], number: int) -> None:
    """SIGKILL takes the rank's descendants too, and returns when the rank is gone."""
    if number != signal.SIGKILL:
        process.send_signal(number)
    elif process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        process.wait()


def run_ranks(count: int, arguments: Sequence[str], extra: Mapping[str, str] | None = None) -> int:
    """Runs `python ARGUMENTS` as `count` local ranks, with `extra` variables."""
    shared = {**LOOPBACK, **os.environ, **(extra or {})}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [
        start_rank(arguments, shared | rank_variables(r, count, r, count)) for r in range(count)
    ]

    def poll() -> Codes:
        time.sleep(POLL_SECONDS)
        return [process.poll() for process in ranks]

    def send(number: int) -> None:
        for process in ranks:
            signal_rank(process, number)

    return supervise(poll, send)


def launcher_signals() -> list[int]:
    """The signals that a launcher passes on. A script's background jobs ignore Ctrl-C."""
    return [
        number
        for number in heeded_signals()
        if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
    ]


def supervise(poll: Callable[[], Codes], send: Callable[[int], None]) -> int:
    """The job's exit status. `poll` waits a moment, and `send` signals every living rank."""
    received: list[int] = []
    interrupts = Interrupts()
    impatient = False

    def receive(number: int, _: object) -> None:
        nonlocal impatient
        if number == signal.SIGINT and interrupts.is_second():
            impatient = True
        received.append(number)

    deadline = math.inf  # a signal sets none: a save may take minutes
    passed_on = 0
    with handling(launcher_signals(), receive):
        try:
            codes = poll()
            while None in codes and awake_time() < deadline and not impatient:
                for number in received[passed_on:]:
                    send(number)
                    passed_on += 1
                # Ctrl-C ends a rank that is still starting with the status of one that has saved.
                interrupted = signal.SIGINT in received and 128 + signal.SIGINT in codes
                if interrupted or any(map(_failed, codes)):
                    deadline = min(deadline, awake_time() + LAST_WORDS_SECONDS)
                codes = poll()
            if impatient:
                tell("interrupted, without waiting for a save")
                show_cursor()
            return _status(codes, received)
        finally:
            send(signal.SIGKILL)  # SIGTERM would start a save that the missing rank can't join


def _failed(code: int | None) -> bool:
    return bool(code) and code not in STOP_STATUSES


def _status(codes: Codes, received: Sequence[int]) -> int:
    if signal.SIGINT in received:
        return 128 + signal.SIGINT
    statuses = []
    for rank, code in enumerate(codes):
        if code and -code in received:
            code = 128 - code  # it was still starting, with nothing to save
        elif code and code < 0:
            tell(f"error: rank {rank} died of signal {-code}.")
            code = 1
        statuses.append(code or 0)
    # Of failures the highest: bad input on one rank is 2, and 1 on those that then lose it.
    return max(statuses, key=lambda status: (_failed(status), status))
