"""A thread on each rank that hears signals, and ends the job when a rank dies or nothing moves.

It talks through a store of rank 0's, never through collectives, so it works wherever the main
thread is stuck. Each rank listens to the heartbeat of the next.
"""

import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn, Self

import torch.distributed as dist

from megarl.cluster.gate import Gate
from megarl.cluster.pulse import Beat, gone, stalled
from megarl.cluster.signals import JOB_SIGNALS, STOP_SIGNALS
from megarl.cluster.status import report_exit
from megarl.cluster.store import serve_store
from megarl.cluster.world import World, lost_a_rank
from megarl.config.run import Run
from megarl.errors import InputError, RunError

PERIOD = 0.5  # seconds between heartbeats
SILENCE = 120.0  # without one, a rank is dead
SILENCE_ONCE_LOST = 2.5  # the same, after a connection has broken


class Watch:
    def __init__(self, world: World, settings: Run) -> None:
        self._world, self._settings, self._store = world, settings, _open_store(world, settings)
        self.gate = Gate(self._store)
        # Gets the turn at which the run stops, on a thread of its own, and says what was saved.
        self.on_stop: Callable[[int], str] = lambda turn: "it had trained nothing yet"
        self._next, self._heard = (world.rank + 1) % world.size, Beat.take(0, world.pulse)
        self._store.set(f"beat/{world.rank}", json.dumps(self._heard))
        for key in ("verdict", "lost"):
            self._store.compare_set(key, "", "null")
        world.barrier()
        self._agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._beats = self._ticks = self._total = 0
        self._silent = self._still = 0.0
        self._stopping, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)

    def __enter__(self) -> Self:
        # Python's own handlers would wait for the main thread to leave a collective.
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in JOB_SIGNALS:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        faulthandler.enable(2)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        rank, where = self._world.rank, self._world.pulse.where
        if error and lost_a_rank(error):
            self.await_verdict()
        if not error:
            self._world.barrier()  # heartbeats go on for as long as any rank listens
        self._closing.set()
        self._wakeup.send(b"\0")
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not error:
            return self._world.barrier()  # nobody needs the store after this
        error.add_note(f"This is rank {rank} on {socket.gethostname()}, in {where}.")
        with contextlib.suppress(dist.DistError):
            status = 2 if isinstance(error, InputError) else 1
            self._publish(f"rank {rank} failed in {where}, and its error says why.", status)
            time.sleep(2 * PERIOD * (self._world.size > 1))  # for the others to read that
        faulthandler.dump_traceback_later(60, file=2, exit=True)  # NCCL can hang on its way out

    def await_verdict(self) -> None:
        """After a broken connection. The process ends here if the watch finds whose it was."""
        with contextlib.suppress(dist.DistError):
            self._store.set("lost", "true")
        time.sleep(3 * SILENCE_ONCE_LOST)

    def _run(self) -> None:
        before = time.monotonic()
        while not self._closing.is_set():
            # For when this thread is stuck too, behind the interpreter's lock or a frozen rank 0.
            faulthandler.dump_traceback_later(self._limits()[1] + 30, file=2, exit=True)
            ready, _, _ = select.select([self._signals], [], [], PERIOD)
            numbers = self._signals.recv(64) if ready else b""
            if signal.SIGINT in numbers:
                _leave(128 + signal.SIGINT, "interrupted" * (self._world.rank == 0))
            seconds, before = time.monotonic() - before, time.monotonic()
            try:
                self._hear_signals(numbers)
                self._listen(min(seconds, 4 * PERIOD))  # others aren't to blame if we were slow
            except dist.DistError:
                if self._stopping.is_set():
                    time.sleep(4 * PERIOD)  # rank 0 may simply have left first
                lost = gone(0, self._heard) if self._next == 0 else "rank 0 is dead or frozen."
                _leave(1, f"error: {lost}" * (self._next == 0 or _leads_node()))

    def _limits(self) -> tuple[str, float]:
        """The setting in force, and its seconds."""
        setting = "start_minutes" if self._world.pulse.starting else "stall_minutes"
        return setting, 60 * getattr(self._settings, setting)

    def _hear_signals(self, numbers: bytes) -> None:
        for number in set(numbers) & set(STOP_SIGNALS):
            self.gate.close(number)
        if self._agent and self._agent != os.getppid():  # SIGUSR1 kills torchrun, and not its ranks
            self.gate.close(signal.SIGUSR1)
        turn, number = self.gate.read()
        if number and not self._stopping.is_set():
            self._stopping.set()
            threading.Thread(target=self._stop, args=(turn, number), daemon=True).start()

    def _listen(self, seconds: float) -> None:
        store, pulse = self._store, self._world.pulse
        self._beats += 1
        store.set(f"beat/{self._world.rank}", json.dumps(Beat.take(self._beats, pulse)))
        new, self._ticks = pulse.ticks != self._ticks, pulse.ticks
        total = store.add("ticks", int(new))
        self._still, self._total = (self._still + seconds) * (total == self._total), total
        verdict, lost, beat = map(
            json.loads, store.multi_get(["verdict", "lost", f"beat/{self._next}"])
        )
        self._silent = (self._silent + seconds) * (beat[0] == self._heard.number)
        self._heard = Beat(*beat)
        if verdict:
            status, text = verdict
            if not self._closing.wait(2 * PERIOD):  # the main thread may have an error of its own
                _leave(status, f"rank {self._world.rank} ends: {text}" * _leads_node())
            return
        setting, limit = self._limits()
        silence = limit if pulse.starting else min(SILENCE, 0.8 * limit)
        if self._silent > (SILENCE_ONCE_LOST if lost else silence):
            self._condemn(gone(self._next, self._heard))
        if self._still > limit:
            beats = store.multi_get([f"beat/{rank}" for rank in range(self._world.size)])
            everyone = {rank: Beat(*json.loads(beat)) for rank, beat in enumerate(beats)}
            self._condemn(stalled(everyone, limit / 60, setting))

    def _publish(self, text: str, status: int = 1) -> bool:
        """Whether this is the job's first verdict."""
        own = json.dumps([status, text])
        return self._store.add("verdicts", 1) == 1 and bool(
            self._store.compare_set("verdict", "null", own)
        )

    def _condemn(self, text: str) -> None:
        if self._publish(text.partition("\n")[0].removesuffix(":")):
            _print(f"error: {text}")
            time.sleep(2 * PERIOD * (self._world.size > 1))
            _leave(1)

    def _stop(self, turn: int, number: int) -> None:
        name, first = signal.Signals(number).name, self._world.rank == 0
        _print(f"{name}: stopping" * first)
        try:
            status, text = 128 + number, f"stopped by {name}; {self.on_stop(turn)}"
        except Exception as error:
            if lost_a_rank(error):
                self.await_verdict()
            reason = error if isinstance(error, RunError) else traceback.format_exc()
            status, text = 1, f"error: {reason}"
        _print(text * first)
        with contextlib.suppress(dist.DistError):  # a launcher ends the rest when one exits
            self._store.add("left", 1)
            while self._store.add("left", 0) < self._world.size:
                time.sleep(0.02)
        time.sleep(0.1 * first)  # with the store
        _leave(status)


def _open_store(world: World, settings: Run) -> dist.Store:
    """Not the launcher's, which outlives a restart with its old keys."""
    if world.size == 1:
        return dist.HashStore()
    host, patience = os.environ["MASTER_ADDR"], timedelta(minutes=settings.start_minutes)
    if world.rank:
        return dist.TCPStore(host, world.gather(0)[0], timeout=patience)
    store = serve_store(host, patience)
    world.gather(store.port)
    return store


def _leads_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _print(text: str) -> None:
    """Past Python's buffers, whose locks the main thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, (text.rstrip() + "\n" * bool(text)).encode(errors="backslashreplace"))


def _leave(status: int, text: str = "") -> NoReturn:
    """The main thread can't be called back. Reward workers end as their connections close."""
    _print(text)
    if sys.stdout.isatty():
        _print("\x1b[?25h")  # a progress bar has hidden the cursor
    report_exit(status)
    os._exit(status)
