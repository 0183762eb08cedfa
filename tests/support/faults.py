"""Things that happen to a real rank as it enters a phase. For `megarl(before=...)`."""

import os
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path


def at(where, action, *arguments, rank=0):
    return partial(_arm, where, partial(action, *arguments), rank)


def _arm(where, action, rank):
    from megarl.cluster.pulse import Pulse

    enter = Pulse.enter

    def entering(self, label):
        enter(self, label)
        if label == where and os.environ["RANK"] == str(rank):
            action()

    Pulse.enter = entering


def send(number):
    os.kill(os.getpid(), number)


def hang():
    threading.Event().wait()


def send_and_hang(number):
    """As in a generation that takes hours."""
    send(number)
    hang()


def send_later(number, seconds):
    threading.Timer(seconds, send, [number]).start()


def suspend(seconds):
    """Stops this process, as Ctrl-Z does, and has it woken."""
    script = f"kill -STOP {os.getpid()}; sleep {seconds}; kill -CONT {os.getpid()}"
    subprocess.run(["sh", "-c", script], check=True)


def lose_readers():
    """Standard output becomes a closed pipe, and standard error a terminal that has hung up."""
    for number, (reader, writer) in ((1, os.pipe()), (2, os.openpty())):
        os.close(reader)
        os.dup2(writer, number)


def kill_in_save(run, step):
    def lurk():
        while not any(Path(run).glob(f"checkpoints/.step_{step}.partial/*")):
            time.sleep(0.0005)
        send(signal.SIGKILL)

    threading.Thread(target=lurk, daemon=True).start()
