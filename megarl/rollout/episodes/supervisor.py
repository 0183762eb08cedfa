"""The parent of an episode worker. It sees to it that no process outlives the worker's rank.

The worker is its child. Orphans pass to it, so it can end all that the users' code has started,
even when the worker has crashed or is stuck in C.
"""

import contextlib
import os
import select
import signal
import sys
import time
import traceback
from typing import NoReturn

import psutil

from megarl.cluster.signals import JOB_SIGNALS
from megarl.cluster.streams import outlive_readers
from megarl.rewards.sandbox import kernel

CLOSE_SECONDS = 10.0  # for the worker to close its environments, once its rank has hung up
_TERM_SECONDS = 2.0  # between SIGTERM and SIGKILL
_POLL_SECONDS = 0.05


def main() -> NoReturn:
    """Takes the rank's socket, and the number of the worker's first call."""
    outlive_readers()  # a tool may print
    for number in JOB_SIGNALS:  # not SIG_IGN, which the programs that tools start would inherit
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with contextlib.suppress(OSError):
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)
    worker = os.fork()
    if worker == 0:
        _run_worker(channel, first_call=int(sys.argv[2]))
    code = _wait_for(worker, channel)
    _end_descendants()
    os._exit(128 - code if code < 0 else code)


def _run_worker(channel: int, first_call: int) -> NoReturn:
    try:
        with contextlib.suppress(OSError):
            kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        from megarl.rollout.episodes.worker import work

        work(channel, first_call)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for(worker: int, channel: int) -> int:
    """Returns the worker's exit code. It is killed if it is still there long after a hang-up."""
    hang_up = select.poll()
    hang_up.register(channel, select.POLLRDHUP)
    seconds_left = CLOSE_SECONDS
    while seconds_left > 0:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status)
        if pid == 0 and hang_up.poll(1000 * _POLL_SECONDS):
            time.sleep(_POLL_SECONDS)
            seconds_left -= _POLL_SECONDS
    os.kill(worker, signal.SIGKILL)
    return 1


def _end_descendants() -> None:
    """SIGTERM comes first, so that a client such as `docker run` can end what it stands for."""
    _signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + _TERM_SECONDS
    with contextlib.suppress(ChildProcessError):  # once none is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if time.monotonic() > deadline:
                _signal_descendants(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
