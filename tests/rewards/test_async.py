"""Async rewards and retries, in a real pool."""

import os
import signal
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.rewards import retries
from megarl.rewards.response import Response, Task
from megarl.rewards.score import Score
from tests.support.rewards import TextPool

ROW = Row("?", "default", "4", {}, "a.jsonl, line 9")
# The response is a call of one of these coroutines.
REWARD = '''
import asyncio, collections, os, pathlib, signal, subprocess, sys, threading, time
HERE = pathlib.Path(__file__).parent
running = peak = 0
tries = collections.Counter()
crowded = asyncio.Event()
together = threading.Barrier(40, timeout=20)  # asyncio's own pool has 32 threads at most

async def crowd(size, value):
    """Returns once `size` calls have been under way together, and in no particular order."""
    global running, peak
    running += 1
    peak = max(peak, running)
    if running == size:
        crowded.set()
    await crowded.wait()
    await asyncio.sleep(value * 7 % 11 / 100)
    running -= 1
    return {"score": value, "peak": peak}

async def later(value, seconds=0.2):
    await asyncio.sleep(seconds)
    return value

async def stubborn():
    try:
        await asyncio.sleep(300)
    except asyncio.CancelledError:
        await asyncio.sleep(0.1)
        return 99

async def swell():
    ballast = b"x" * 400_000_000
    await asyncio.sleep(300)

async def orphan():
    script = "setsid sleep 300 >/dev/null & echo $!"
    return {"score": int(subprocess.check_output(["sh", "-c", script])), "pid": os.getpid()}

async def flaky(name, failures):
    tries[name] += 1
    if tries[name] <= failures:
        raise ConnectionError(f"try {tries[name]}")
    return 1

async def compute_score(solution_str):
    return await eval(solution_str)
'''


@pytest.fixture
def pool_of(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    with ExitStack() as stack:

        def start(is_async=True, **settings):
            reward = Reward(function=f"{tmp_path}/mine.py", workers=1, **settings)
            return stack.enter_context(closing(TextPool(reward, is_async)))

        yield start


def scored(pool, responses):
    for index, response in enumerate(responses):
        pool.submit(index, ROW, response)
    scores = pool.collect()
    return [scores[index] for index in range(len(responses))]


def test_hundreds_are_in_flight_up_to_the_limit_and_each_gets_its_own_score(pool_of):
    pool = pool_of(calls_in_flight=300, timeout_s=30.0)
    scores = scored(pool, [f"crowd(300, {value})" for value in range(1000)])
    assert [score.value for score in scores] == list(range(1000))
    assert {score.extras["peak"] for score in scores} == {300}
    in_threads = scored(pool, 40 * ["asyncio.to_thread(together.wait)"])
    assert sorted(score.value for score in in_threads) == list(range(40))


def test_pools_divide_the_limit():
    shares = [Reward(calls_in_flight=10).divided(index, 4).calls_in_flight for index in range(4)]
    assert shares == [3, 3, 2, 2]
    assert Reward(calls_in_flight=1).divided(1, 2).calls_in_flight == 1
    assert [Reward(workers=5).divided(0, 2, share).workers for share in (False, True)] == [5, 3]


def test_a_call_that_fails_or_runs_out_of_time_costs_no_other(pool_of, capfd):
    pool = pool_of(timeout_s=1.0)
    cancelled = "asyncio.current_task().cancel() and later(1)"
    scores = scored(pool, ["stubborn()", "sys.exit(3)", cancelled, "later(5)"])
    assert [score.status for score in scores] == ["timeout", "error", "error", "ok"]
    assert "line 9" in scores[0].detail and "reward.timeout_s" in scores[0].detail
    assert scored(pool, ["later(6)"]) == [Score(6, {})]  # and not the 99 that came late
    assert "lost their process" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("response", "reason", "seconds"),
    [
        ("os._exit(3)", "exited with 3", 60.0),
        ("time.sleep(300)", "reward.timeout_s", 0.7),
        ("swell()", "reward.memory_gib=0.25", 60.0),
    ],
)
def test_a_call_that_ruins_the_process_fails_alone(pool_of, capfd, response, reason, seconds):
    pool = pool_of(timeout_s=seconds, memory_gib=0.25)
    first, bad, last = scored(pool, ["later(1, 0.1)", response, "later(2, 0.1)"])
    assert (first, last) == (Score(1, {}), Score(2, {}))
    assert reason in bad.detail and reason in capfd.readouterr().err


def test_a_stopped_worker_is_named_and_no_process_is_left(pool_of, monkeypatch, capfd):
    monkeypatch.setattr("megarl.rewards.worker_process._STOPPED_SECONDS", 0.2)
    pool = pool_of()
    [worker] = scored(pool, ["later(os.getppid(), 0)"])
    os.kill(int(worker.value), signal.SIGSTOP)
    assert scored(pool, ["later(1, 0)"]) == [Score(1, {})]
    assert f"process {worker.value:.0f} " in capfd.readouterr().err

    pool.submit("hangs", ROW, "later(1, 300)")
    pool.submit("orphan", ROW, "orphan()")
    [started] = pool.ready(60)["orphan"]
    pids = [int(started.value), int(started.extras["pid"])]
    assert all(map(psutil.pid_exists, pids))
    pool.close()
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("is_async", [True, False])
def test_a_failure_is_tried_again_so_many_times(pool_of, monkeypatch, is_async):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.01)
    pool = pool_of(is_async, retries=2)
    *good, bad = scored(pool, [f"flaky({count}, {count})" for count in range(4)])
    assert good == [Score(1, {"retries": count}) for count in range(3)]
    assert bad.status == "error" and "try 3" in bad.detail


def test_the_pause_doubles_up_to_a_minute_and_follows_the_server(monkeypatch):
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: 100.0))
    call = retries.Call("key", Task(None, [Response(ROW, "")]), retries=20)
    for least in (1, 2, 4, 8, 16, 32, 60, 60):
        call.record([Score(0, {}, "error")])
        assert least <= call.seconds_to_wait <= min(1.5 * least, 60)

    call = retries.Call("key", call.task, retries=20)
    call.record([Score(0, {}, "error", retry_after=17)])
    assert call.seconds_to_wait == 17
    call.record([Score(0, {}, "timeout", excused=True)])
    assert call.is_done
