"""Threads on each rank that hear signals, and end the job when a rank dies or nothing moves.

They talk through a store of rank 0's, never through collectives, so they work wherever the main
thread is stuck. Each rank listens to the heartbeat of the next. A call to the store blocks while
rank 0 is frozen, so the thread that hears signals makes none, and times those of the other.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from megarl.cluster.clock import awake_time
from megarl.cluster.gate import ERROR, STALL, Gate
from megarl.cluster.guard import guarded
from megarl.cluster.leaving import attempt, clean_up, leave, tell
from megarl.cluster.pulse import Heartbeat, describe_lost_rank, describe_stall
from megarl.cluster.signals import SUPERVISED, Interrupts, asks_to_stop, signal_name, signal_socket
from megarl.cluster.stop import save_together, wait_for_all
from megarl.cluster.store import serve_store
from megarl.cluster.world import WATCHED, World, lost_a_rank
from megarl.config.run import Run
from megarl.errors import InputError

# All in seconds.
PERIOD = 0.5  # between heartbeats
SILENCE = 110.0  # without one, a rank is dead
SILENCE_ONCE_LOST = 2.5  # the same, after a connection has broken
STORE_SILENCE = 5.0  # the least that rank 0's store gets to answer
SAVE_SILENCE = 15.0  # the least that a save after a fault gets to write something
STUCK_MARGIN = 30.0  # beyond the stall limit, for an interpreter that runs no thread
UNWINDING = 30.0  # for a main thread to get out with its error
SHUTDOWN = 60.0  # for the interpreter to exit after an error

_CTRL_C_HINT = "The last finished step is saved first. Another Ctrl-C leaves at once."


class Watch:
    """Saves and stops the job on a signal, an error or a stall, and names a rank that is lost."""

    def __init__(self, world: World, settings: Run) -> None:
        self._world = world
        self._settings = settings
        self._store = _open_store(world, settings)
        self.gate = Gate(self._store)
        # Gets the turn at which the run stops, on a thread of its own, and says what was saved.
        self.on_stop: Callable[[int], str] = lambda turn: "it had trained nothing yet"
        # Set when the run stops for an error or a stall: a turn under way may never end.
        self.failed = threading.Event()

        self._next_rank = (world.rank + 1) % world.size
        self._last_beat = Heartbeat.take(0, world.pulse)
        self._store.set(f"beat/{world.rank}", json.dumps(self._last_beat))
        for key in ("verdict", "lost"):
            self._store.compare_set(key, "", "null")
        world.barrier()

        self._torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._beats_sent = 0
        self._own_ticks = 0
        self._all_ticks = 0
        self._silent_seconds = 0.0  # without a heartbeat of the next rank
        self._stalled_seconds = 0.0  # without progress on any rank
        self._listened_at = awake_time()  # when the store last answered
        self._signal = 0  # the first that this rank heard
        self._reason = 0  # for which the gate was closed, once this rank has seen that
        self._has_error = False  # the main thread, which waits to raise it
        self._wake_listener = threading.Event()  # wakes the listener early
        self._stop_ended = threading.Event()
        self._ending = threading.Event()  # the process is about to end, and needs no more verdicts
        self._closing = threading.Event()
        self._signal_thread = threading.Thread(
            target=self._handle_signals, name="signals", daemon=True
        )
        self._listener = threading.Thread(target=self._run_listener, name="watch", daemon=True)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._signals, self._wakeup = stack.enter_context(signal_socket())
            if not faulthandler.is_enabled():
                faulthandler.enable(2)
                stack.callback(faulthandler.disable)
            name = f"rank {self._world.rank} on {socket.gethostname()}"
            self._extend_deadline = stack.enter_context(guarded(name))
            self._signal_thread.start()
            self._listener.start()
            stack.callback(self._end_threads)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._cleanup:
            if error:
                self._announce_error(error)
                return
            self._world.barrier()  # heartbeats go on for as long as any rank listens
            self._end_threads()
            self._extend_deadline(self._stall_limit() + STUCK_MARGIN)
            self._world.barrier()  # nobody needs the store after this

    def stop_for_error(self) -> None:
        """Has all ranks save, and returns when they have, or can't. The caller then raises.

        For the main thread. If a signal came first, its stop ends the process instead.
        """
        self._has_error = True
        self.failed.set()
        self._wake_listener.set()
        self._stop_ended.wait()

    def await_verdict(self) -> None:
        """Waits after a broken connection. The process ends here if a rank is found dead."""
        attempt(lambda: self._store.set("lost", "true"), dist.DistError)
        time.sleep(3 * SILENCE_ONCE_LOST)

    def _announce_error(self, error: BaseException) -> None:
        """Tells the other ranks of the main thread's error."""
        rank = self._world.rank
        where = self._world.pulse.where
        if lost_a_rank(error):
            self.await_verdict()
        self._end_threads()
        error.add_note(f"This is rank {rank} on {socket.gethostname()}, in {where}.")
        if self._world.size > 1:
            status = 2 if isinstance(error, InputError) else 1
            text = f"rank {rank} failed in {where}, and its error says why."
            attempt(lambda: self._publish(text, status), dist.DistError)
            time.sleep(2 * PERIOD)  # for the others to read that
        if self._world.size > 1 or self._world.device.type == "cuda":
            # NCCL can hang on its way out. Not from now, since the caller may live on.
            atexit.register(faulthandler.dump_traceback_later, SHUTDOWN, file=2, exit=True)

    def _end_threads(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._wake_listener.set()
        self._wakeup.send(b"\0")
        self._signal_thread.join()
        self._listener.join(STORE_SILENCE)

    def _stall_setting(self) -> str:
        """The setting that limits a stall at present."""
        return "start_minutes" if self._world.pulse.starting else "stall_minutes"

    def _stall_limit(self) -> float:
        """The seconds that the present setting allows without progress."""
        return float(60 * getattr(self._settings, self._stall_setting()))

    def _silence_limit(self) -> float:
        """The seconds without a heartbeat that mean a dead rank. They pass before a stall's."""
        return min(SILENCE, 0.8 * self._stall_limit())

    def _handle_signals(self) -> None:
        """The thread that hears signals, and notices when rank 0's store stops answering."""
        interrupts = Interrupts()
        while not self._closing.is_set():
            self._extend_deadline(self._stall_limit() + STUCK_MARGIN)
            ready, _, _ = select.select([self._signals], [], [], PERIOD)
            numbers = self._signals.recv(64) if ready else b""
            for number in filter(asks_to_stop, numbers):
                if number == signal.SIGINT:
                    self._handle_interrupt(interrupts)
                self._signal = self._signal or number
                self._wake_listener.set()
            unanswered = awake_time() - self._listened_at
            if self._world.rank > 0 and unanswered > max(self._silence_limit(), STORE_SILENCE):
                self._end_without_rank_0()

    def _handle_interrupt(self, interrupts: Interrupts) -> None:
        is_first = self._world.rank == 0
        if interrupts.is_second() and SUPERVISED not in os.environ:
            leave(
                128 + signal.SIGINT, "interrupted, without waiting for a save" if is_first else ""
            )
        if is_first and self._reason and self._reason != signal.SIGINT:
            tell(_CTRL_C_HINT)

    def _run_listener(self) -> None:
        """The thread that talks to the store."""
        while not self._ending.is_set():
            self._wake_listener.wait(PERIOD)
            self._wake_listener.clear()
            if self._closing.is_set():
                return
            try:
                self._check_gate()
                self._exchange_heartbeats()
            except dist.DistError:
                if self._reason:
                    time.sleep(4 * PERIOD)  # rank 0 may simply have left first
                self._end_without_rank_0()
            except Exception:  # without this thread, the job could wait for ever
                tell(traceback.format_exc())
                self._end(1)

    def _check_gate(self) -> None:
        """Closes the gate if this rank has a reason, and begins the stop once any rank has."""
        if self._reason:
            return
        if self._signal:
            self.gate.close(self._signal)
        elif self._torchrun_pid and self._torchrun_pid != os.getppid():
            self.gate.close(signal.SIGUSR1)  # which kills torchrun, and not its ranks
        elif self._has_error:
            self.gate.close(ERROR)
        turn, self._reason = self.gate.read()
        if self._reason in (ERROR, STALL):
            self.failed.set()
        if self._reason:
            self._stalled_seconds = 0.0
            threading.Thread(target=self._stop, args=(turn,), name="stop", daemon=True).start()

    def _exchange_heartbeats(self) -> None:
        """Sends a heartbeat, and judges what has come since the last."""
        store = self._store
        pulse = self._world.pulse
        self._beats_sent += 1
        store.set(f"beat/{self._world.rank}", json.dumps(Heartbeat.take(self._beats_sent, pulse)))
        now = awake_time()
        seconds = min(now - self._listened_at, 4 * PERIOD)  # others aren't to blame if we were slow
        self._listened_at = now

        own_ticks = pulse.ticks
        all_ticks = store.add("ticks", int(own_ticks != self._own_ticks))
        if all_ticks == self._all_ticks:
            self._stalled_seconds += seconds
        else:
            self._stalled_seconds = 0.0
        self._own_ticks = own_ticks
        self._all_ticks = all_ticks

        values = store.multi_get(["verdict", "lost", f"beat/{self._next_rank}"])
        verdict, lost, fields = map(json.loads, values)
        beat = Heartbeat(*fields)
        if beat.number == self._last_beat.number:
            self._silent_seconds += seconds
        else:
            self._silent_seconds = 0.0
        self._last_beat = beat

        # While a rank starts, a library may keep its other threads from running for long.
        silence = self._stall_limit() if pulse.starting else self._silence_limit()
        if verdict:
            self._follow_verdict(*verdict)
        elif self._silent_seconds > (SILENCE_ONCE_LOST if lost else silence):
            self._fail_job(describe_lost_rank(self._next_rank, self._last_beat))
        elif self._stalled_seconds > self._patience():
            self._handle_stall()

    def _patience(self) -> float:
        """The seconds without progress that are a stall."""
        if self._reason == STALL:  # the save may well hang on the same cause
            return max(min(self._stall_limit(), SILENCE), SAVE_SILENCE)
        if self._reason:
            return max(self._stall_limit(), SAVE_SILENCE)
        return self._stall_limit()

    def _handle_stall(self) -> None:
        if self._reason == STALL:
            self._fail_job(f"the save was given up, after {self._patience():g} s without progress.")
        elif self._reason:
            self._fail_job(self._describe_stall())
        elif self._store.add("stalls", 1) == 1:
            tell(f"error: {self._describe_stall()}")
            self.gate.close(STALL)

    def _describe_stall(self) -> str:
        values = self._store.multi_get([f"beat/{rank}" for rank in range(self._world.size)])
        beats = {rank: Heartbeat(*json.loads(value)) for rank, value in enumerate(values)}
        return describe_stall(beats, self._stall_limit() / 60, self._stall_setting())

    def _publish(self, text: str, status: int = 1) -> bool:
        """Tells all ranks why the job ends. Returns False if another rank was first."""
        if self._store.add("verdicts", 1) > 1:
            return False
        self._store.set("verdict", json.dumps([status, text]))
        return True

    def _fail_job(self, text: str) -> None:
        """Ends the whole job with this error, unless another rank has begun to."""
        if self._publish(text.partition("\n")[0].removesuffix(":")):
            tell(f"error: {text}")
            self._end(1, grace=2 * PERIOD if self._world.size > 1 else 0.0)  # others read it

    def _follow_verdict(self, status: int, text: str) -> None:
        """Ends on another rank's verdict, unless the main thread comes out with an error."""
        line = f"rank {self._world.rank} ends: {text}" if _leads_node() else ""
        self._end(status, line, grace=3 * PERIOD)

    def _end_without_rank_0(self) -> None:
        if self._ending.is_set() or self._closing.is_set():
            return
        if self._next_rank == 0:
            tell(f"error: {describe_lost_rank(0, self._last_beat)}")
        elif _leads_node():
            tell("error: rank 0 is dead or frozen.")
        self._end(1)

    def _end(self, status: int, text: str = "", grace: float = 0.0) -> None:
        """Ends the process after `grace` seconds, unless the main thread has left the watch."""
        self._ending.set()
        if self._has_error:
            self._stop_ended.set()
            grace = UNWINDING
        if not self._closing.wait(grace):
            leave(status, text)

    def _stop(self, turn: int) -> None:
        """The thread that saves once the gate is closed, and then ends the process."""
        reason = self._reason
        rank = self._world.rank
        cause = {ERROR: "an error", STALL: "the stall"}.get(reason) or signal_name(reason)
        if rank == 0 and reason > 0:
            tell(f"{cause}: stopping")
        if rank == 0 and reason == signal.SIGINT:
            tell(_CTRL_C_HINT)
        outcome = save_together(self._store, self._world, lambda: self._save(turn), self._closing)
        if outcome is None:
            return
        if rank == 0 and outcome.failed and reason > 0:
            tell(f"error: {outcome.text}")
        elif rank == 0:
            tell(f"stopped by {cause}; {outcome.text}")
        clean_up()
        wait_for_all(self._store, self._world)

        if reason == ERROR:
            self._stop_ended.set()  # the rank that has the error raises it, and the others follow
        elif reason == STALL or outcome.failed:
            self._end(1)
        else:
            leave(128 + reason)

    def _save(self, turn: int) -> str:
        try:
            return self.on_stop(turn)
        except Exception as error:
            if lost_a_rank(error):
                self.await_verdict()
            raise


def _open_store(world: World, settings: Run) -> dist.Store:
    """A store of rank 0's. The launcher's would outlive a restart, with its old keys."""
    if world.size == 1:
        return dist.HashStore()
    host = os.environ["MASTER_ADDR"]
    patience = timedelta(minutes=settings.start_minutes)
    if world.rank == 0:
        store = serve_store(host, patience)
        world.broadcast(store.port)
    else:
        port = world.broadcast(0)
        store = dist.TCPStore(host, port, timeout=patience)
    store.set_timeout(WATCHED)  # its own clock would count a suspension
    return store


def _leads_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"
