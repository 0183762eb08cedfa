"""The watch over real ranks that train nothing. Their save writes a file."""

import ctypes
import faulthandler
import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from megarl.cluster import clock
from megarl.cluster import watch as watch_module
from megarl.cluster.watch import Watch
from megarl.cluster.world import join_world
from megarl.config.run import Run
from megarl.errors import InputError, RunError
from tests.support import faults
from tests.support.processes import launch


@contextmanager
def watched(folder, stall_seconds=600):
    """A rank after its first step."""
    settings = Run(stall_minutes=stall_seconds / 60)
    with join_world(settings) as world, Watch(world, settings) as watch:

        def save(turn):
            (folder / f"saved_{world.rank}").write_text(str(turn))
            return f"saved turn {turn}"

        watch.on_stop = save
        watch.gate.enter(1)
        world.barrier()
        world.pulse.starting = False
        world.pulse.enter("step 2")
        yield world, watch


def savers(folder):
    return sorted(int(path.name[6:]) for path in folder.glob("saved_*"))


def _fail(folder, failing):
    try:
        with watched(folder) as (world, watch):
            if world.rank in failing:
                watch.stop_for_error()
                assert savers(folder) == list(range(world.size))
                assert watch.failed.is_set()
                raise InputError("the judge is gone")
            world.barrier()
    except InputError as error:
        os.write(2, f"rank {os.environ['RANK']} raised: {error}\n".encode())
        raise SystemExit(2) from None


@pytest.mark.parametrize(("ranks", "failing"), [(1, [0]), (2, [1]), (3, [0, 2])])
def test_an_error_has_all_ranks_save_and_is_then_raised(ranks, failing, tmp_path):
    done = launch(ranks, _fail, tmp_path, failing)
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("stopped by an error; saved turn 1\n") == 1
    for rank in failing:
        assert f"rank {rank} raised: the judge is gone" in done.stderr


def _fail_and_not_save(folder, refuses):
    def refuse(turn):
        raise RunError("the step had begun")

    watch_module.SAVE_SILENCE = 1
    with watched(folder, stall_seconds=600 if refuses else 2) as (world, watch):
        watch.on_stop = refuse if refuses and world.rank else lambda turn: faults.hang()
        if world.rank == world.size - 1:
            watch.stop_for_error()
            raise RunError("the judge is gone")
        faults.hang()


@pytest.mark.parametrize(
    ("ranks", "refuses", "why"),
    [(2, True, "stopped by an error; the step had begun"), (1, False, "no rank has made progress")],
)
def test_an_error_is_raised_though_the_save_never_ends(ranks, refuses, why, tmp_path):
    done = launch(ranks, _fail_and_not_save, tmp_path, refuses, timeout=60)
    assert done.returncode == 1
    assert why in done.stderr
    assert "RunError: the judge is gone" in done.stderr


def _signal_the_last_rank(folder, number):
    signal.signal(number, signal.SIG_DFL)
    with watched(folder) as (world, _):
        if world.rank == world.size - 1:
            faults.send_and_hang(number)
        world.barrier()


@pytest.mark.parametrize(
    ("ranks", "name", "number"),
    [
        (2, "SIGINT", 2),
        (1, "SIGQUIT", 3),
        (1, "SIGUSR2", 12),
        (1, "SIGALRM", 14),
        (2, "SIGXCPU", 24),
        (1, "SIGRTMIN+3", signal.SIGRTMIN + 3),
    ],
)
def test_any_signal_saves_on_all_ranks(ranks, name, number, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGARL_STATUS_FILE", str(tmp_path / "status"))
    done = launch(ranks, _signal_the_last_rank, tmp_path, number)
    assert done.returncode == 128 + number
    assert done.stderr.endswith(f"stopped by {name}; saved turn 1\n")
    assert ("Another Ctrl-C leaves at once" in done.stderr) == (name == "SIGINT")
    assert savers(tmp_path) == list(range(ranks))
    assert (tmp_path / "status").read_text().split() == ["stopped"] * ranks


def _get_signals_with_other_uses(folder):
    alarms = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, lambda number, _: alarms.append(number))
    with watched(folder):
        faults.send(signal.SIGHUP)
        faults.send(signal.SIGALRM)
        time.sleep(1)
    assert alarms == [signal.SIGALRM]


def test_a_signal_that_is_ignored_or_handled_stops_nothing(tmp_path):
    done = launch(1, _get_signals_with_other_uses, tmp_path)
    assert (done.returncode, savers(tmp_path)) == (0, []), done.stderr


def _interrupt_twice(folder, supervised):
    def save(turn):
        time.sleep(0.3)
        faults.send(signal.SIGINT)
        time.sleep(1 if supervised else 60)
        return "saved"

    if supervised:
        os.environ["MEGARL_SUPERVISED"] = "1"
    with watched(folder) as (_, watch):
        watch.on_stop = save
        faults.send_and_hang(signal.SIGINT)


@pytest.mark.parametrize(
    ("supervised", "last_line"),
    [(False, "interrupted, without waiting for a save"), (True, "stopped by SIGINT; saved")],
)
def test_a_second_ctrl_c_leaves_unless_a_launcher_counts_them(supervised, last_line, tmp_path):
    done = launch(1, _interrupt_twice, tmp_path, supervised)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (130, last_line)


def _signal_and_fail(folder):
    with watched(folder) as (_, watch):
        watch.gate.close(signal.SIGTERM)
        watch.stop_for_error()
        raise RunError("the judge is gone")


def test_a_signal_that_came_first_wins_over_an_error(tmp_path):
    done = launch(1, _signal_and_fail, tmp_path)
    assert (done.returncode, savers(tmp_path)) == (143, [0])


def _stall_in_the_save_too(folder):
    watch_module.SAVE_SILENCE = 1
    with watched(folder, stall_seconds=1) as (_, watch):
        watch.on_stop = lambda turn: faults.hang()
        faults.hang()


def test_a_stall_ends_though_its_save_hangs(tmp_path):
    done = launch(1, _stall_in_the_save_too, tmp_path, timeout=60)
    assert done.returncode == 1
    assert "no rank has made progress" in done.stderr
    assert "the save was given up" in done.stderr


def _freeze_rank_0(folder):
    watch_module.SILENCE = watch_module.STORE_SILENCE = 3
    with watched(folder) as (world, _):
        if world.rank == 0:
            faults.send(signal.SIGSTOP)
        try:
            world.barrier()
        finally:
            faults.hang()


def test_a_frozen_rank_0_is_named(tmp_path):
    done = launch(2, _freeze_rank_0, tmp_path, timeout=60)
    assert done.returncode == 1
    assert f"error: rank 0 on {socket.gethostname()} is dead or frozen" in done.stderr


def _sleep_past_every_limit(folder):
    watch_module.STUCK_MARGIN = watch_module.STORE_SILENCE = 0
    clock.LONGEST_GAP = 0.6
    with watched(folder, stall_seconds=4) as (world, _):
        time.sleep(2 * watch_module.PERIOD)  # the short limits are in force
        world.pulse.tick()
        world.barrier()
        faults.suspend(5.5)
        time.sleep(watch_module.PERIOD)
        world.pulse.starting = True


def test_a_suspended_job_goes_on(tmp_path):
    done = launch(2, _sleep_past_every_limit, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def _hold_the_interpreter(folder):
    watch_module.STUCK_MARGIN = 0
    with watched(folder, stall_seconds=2) as (world, _):
        for _ in range(10):
            time.sleep(0.1)
            world.pulse.tick()
        ctypes.PyDLL(None).pause()
        ctypes.PyDLL(None).pause()


def test_a_stuck_interpreter_is_named_and_ended(tmp_path):
    done = launch(1, _hold_the_interpreter, tmp_path, timeout=60)
    assert done.returncode == -signal.SIGKILL
    assert f"error: rank 0 on {socket.gethostname()} is stuck" in done.stderr
    assert "in _hold_the_interpreter" in done.stderr


def _process_state():
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    handlers = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
    threads = {thread.name for thread in threading.enumerate()}
    return handlers, wakeup, faulthandler.is_enabled(), threads, psutil.Process().children()


def _watch_and_live_on(folder, fails):
    watch_module.SHUTDOWN = 0.1
    _, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, print)
    before = _process_state()
    with suppress(RunError), watched(folder):
        assert _process_state() != before
        if fails:
            raise RunError("the judge is gone")
    time.sleep(0.5)
    assert _process_state() == before


@pytest.mark.parametrize("fails", [False, True])
def test_the_watch_leaves_the_process_as_it_was(fails, tmp_path):
    done = launch(2, _watch_and_live_on, tmp_path, fails)
    assert done.returncode == 0, done.stderr
