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

from megarl.cluster.local import LOOPBACK, free_port
from megarl.cluster.signals import JOB_SIGNALS, STOP_SIGNALS
from megarl.errors import InputError

LAST_WORDS_SECONDS = 5.0  # after one rank fails, for the others to print what they know
INTERRUPT_SECONDS = 2.0  # after Ctrl-C, for the ranks to tidy up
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
    arguments: Sequence[str], env: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """`python ARGUMENTS`, which the kernel kills when the calling thread ends."""
    threads = max(1, len(os.sched_getaffinity(0)) // int(env["LOCAL_WORLD_SIZE"]))
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some

    env = {"OMP_NUM_THREADS": str(threads), **env}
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
        if number != signal.SIGINT:  # they had it from the terminal, and a second would cut in
            for process in ranks:
                signal_rank(process, number)

    return supervise(poll, send)


def supervise(poll: Callable[[], Codes], send: Callable[[int], None]) -> int:
    """The job's exit status. `poll` waits a moment, and `send` signals every living rank."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in JOB_SIGNALS
        if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
    }
    deadline, handled = math.inf, 0
    try:
        while None in (codes := poll()) and time.monotonic() < deadline:
            for number in received[handled:]:
                handled += 1
                send(number)
                if number == signal.SIGINT:  # the others have no deadline: a save may take minutes
                    deadline = min(deadline, time.monotonic() + INTERRUPT_SECONDS)
            if any(map(_failed, codes)):
                deadline = min(deadline, time.monotonic() + LAST_WORDS_SECONDS)
        return _status(codes, received)
    finally:
        send(signal.SIGKILL)  # SIGTERM would start a save that the missing rank can't join
        for number, handler in previous.items():
            signal.signal(number, handler)


def _failed(code: int | None) -> bool:
    return code not in (None, 0, *(128 + number for number in STOP_SIGNALS))


def _status(codes: Codes, received: Sequence[int]) -> int:
    if signal.SIGINT in received:
        return 128 + signal.SIGINT
    statuses = []
    for rank, code in enumerate(codes):
        if code and -code in received:
            code = 128 - code  # it was still starting, with nothing to save
        elif code and code < 0:
            print(f"error: rank {rank} died of signal {-code}.", file=sys.stderr)
            code = 1
        statuses.append(code or 0)
    # Of failures the highest: bad input on one rank is 2, and 1 on those that then lose it.
    return max(statuses, key=lambda status: (_failed(status), status))
