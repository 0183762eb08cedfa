import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.errors import RunError
from megarl.rewards import waiting
from megarl.rewards.pool import RewardPool, check_failures
from megarl.rewards.score import Score
from tests.support.rewards import TextPool

ROW = Row("?", "default", "4", {}, "a.jsonl, line 9")
TOWER = r"\boxed{9^{9^{9^9}}}"
# The response is an expression, and its value is the score.
REWARD = '''
import ctypes, os, pathlib, signal, subprocess, sys, time
HERE = pathlib.Path(__file__).parent

def note(pid):
    (HERE / f"{pid}.pid").touch()

def hang(child=False):
    if child:  # an orphan in a session of its own, as a daemon is
        script = "setsid sleep 300 >/dev/null & echo $!"
        note(int(subprocess.check_output(["sh", "-c", script])))
    note(os.getppid())
    note(os.getpid())
    while True:
        pass

def gate():
    note(os.getppid())
    note(os.getpid())
    while not (HERE / "open").exists():
        time.sleep(0.01)
    return 1

def fork(ending):
    """Scores the exit code of a fork that evaluates `ending`, and goes on if it can."""
    pid = os.fork()
    if pid == 0:
        return eval(ending)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def compute_score(solution_str, **rest):
    return eval(solution_str)
'''


@pytest.fixture
def pool_of(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(TextPool(Reward(**{"function": f"{tmp_path}/mine.py", **settings})))
        )


def scored(pool, responses, row=ROW):
    for index, response in enumerate(responses):
        pool.submit(index, row, response)
    scores = pool.collect()
    return [scores[index] for index in range(len(responses))]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def noted(folder, at_least):
    until(lambda: len(list(folder.glob("*.pid"))) >= at_least)
    return [int(path.stem) for path in folder.glob("*.pid")]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_endless_comparison_times_out_from_a_thread(pool_of):
    pool = pool_of(function=None, workers=1, timeout_s=2.0)
    with ThreadPoolExecutor() as thread:
        scores = thread.submit(scored, pool, [TOWER, *[r"\boxed{\sqrt{16}}"] * 20]).result()
    assert [(s.value, s.status) for s in scores] == [(0, "timeout"), *[(1, "ok")] * 20]
    assert "line 9" in scores[0].detail and "reward.timeout_s" in scores[0].detail
    check_failures(scores[:1], 1, Reward())  # the answer's fault, so the run goes on

    [dapo] = scored(pool, [TOWER], Row("?", "math_dapo", "4", {}, "here"))
    assert (dapo.value, dapo.extras["acc"], dapo.status) == (-1, 0, "timeout")


def test_imports_are_off_the_clock(pool_of, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD + "time.sleep(1.2)")
    assert scored(pool_of(timeout_s=1.0), ["2"]) == [Score(2, {})]


def test_more_endless_loops_than_workers_leave_no_process(pool_of, tmp_path):
    pool = pool_of(workers=2, timeout_s=1.0)
    scores = scored(pool, ["hang(child=True)", "hang()", "hang()", "1"])
    assert [(s.value, s.status) for s in scores] == [*[(0, "timeout")] * 3, (1, "ok")]
    pids = noted(tmp_path, 6)
    left = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    assert [process.ppid() for process in left] == [os.getpid()] * 2  # the two workers
    pool.close()
    assert not any(map(psutil.pid_exists, pids))


def test_a_reward_that_ends_its_process_is_an_error_and_the_pool_goes_on(pool_of):
    reasons = {
        "__import__('resource').setrlimit(4, (0, 0)) or ctypes.string_at(0)": "Segmentation fault",
        "os._exit(0)": "exited with 0",
        "(b'x' * 400_000_000, time.sleep(60))": "reward.memory_gib=0.25",
        "os.kill(os.getppid(), signal.SIGKILL) or time.sleep(60)": "worker was lost",
    }
    pool = pool_of(workers=1, memory_gib=0.25)
    for response, reason in reasons.items():
        bad, good = scored(pool, [response, "1"])
        assert (bad.value, bad.status, bad.excused, good) == (0, "error", False, Score(1, {}))
        assert reason in bad.detail and "line 9" in bad.detail


def test_scoring_goes_on_unattended_and_through_the_jobs_signals(pool_of, tmp_path):
    pool = pool_of(workers=1)
    pool.submit("first", ROW, "gate()")
    pool.submit("second", ROW, f"(HERE / 'done').touch() or len({'x' * 5_000_000!r})")
    with pytest.raises(ValueError, match="twice"):
        pool.submit("first", ROW, "1")
    for pid in noted(tmp_path, 2):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(pid, number)
    (tmp_path / "open").touch()
    until((tmp_path / "done").exists)
    assert pool.collect() == {"first": Score(1, {}), "second": Score(5_000_000, {})}
    assert pool.ready() == {}


def test_workers_are_light_and_their_programs_can_be_ended(pool_of):
    heavy = "len(sys.modules.keys() & {'torch', 'numpy', 'sympy', 'pyarrow', 'aiohttp'})"
    ended = "subprocess.call(['sh', '-c', 'kill -TERM $$'])"
    assert [s.value for s in scored(pool_of(workers=1), [heavy, ended])] == [0, -signal.SIGTERM]


@pytest.mark.parametrize("stopped", [False, True])
def test_closing_ends_work_in_progress(pool_of, tmp_path, stopped):
    pool = pool_of(workers=1)
    for key in range(3):
        pool.submit(key, ROW, "hang(child=True)")
    pids = noted(tmp_path, 3)
    for pid in pids if stopped else ():
        os.kill(pid, signal.SIGSTOP)
    pool.close()
    assert not any(map(psutil.pid_exists, pids))
    assert pool.ready() == {}


@pytest.mark.parametrize("stopped", [False, True])
def test_workers_die_with_a_killed_parent(tmp_path, stopped):
    (tmp_path / "mine.py").write_text(REWARD)
    rows = json.dumps({"response": "hang(child=True)"})
    (tmp_path / "rows.jsonl").write_text(rows)
    command = [sys.executable, "-m", "megarl", "score", "rows.jsonl", "reward.function=mine.py"]
    with subprocess.Popen(command, cwd=tmp_path) as parent:
        try:
            pids = noted(tmp_path, 3)
            assert all(map(running, pids))
            for pid in pids if stopped else ():
                os.kill(pid, signal.SIGSTOP)
        finally:
            parent.kill()
    until(lambda: not any(map(running, pids)))


def test_a_fork_of_the_reward_gives_no_score(pool_of):
    endings = {"-1": 0, "sys.exit(7)": 7, "sys.exit()": 0, "1 / 0": 1}
    responses = [text for ending in endings for text in (f"fork({ending!r})", "50")]
    expected = [Score(value, {}) for code in endings.values() for value in (code, 50)]
    assert scored(pool_of(workers=1), responses) == expected


def test_a_fork_at_import_gives_no_score(pool_of, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD + "os.fork() and os.wait()")
    assert scored(pool_of(workers=1), ["1", "2"]) == [Score(1, {}), Score(2, {})]


@pytest.mark.parametrize(
    ("patience", "message"),
    [("_STOPPED_SECONDS", "was stopped"), ("GRACE_SECONDS", "gave no answer")],
)
def test_a_stuck_worker_is_named_and_replaced(pool_of, tmp_path, monkeypatch, patience, message):
    pool = pool_of(workers=1, timeout_s=1.0)
    [worker] = scored(pool, ["os.getppid()"])
    with monkeypatch.context() as patch:
        patch.setattr(f"megarl.rewards.worker_process.{patience}", 0.2)
        [stuck] = scored(pool, ["os.kill(os.getppid(), signal.SIGSTOP) or hang(child=True)"])
    assert (stuck.status, stuck.excused) == ("timeout", False)
    assert f"process {worker.value:.0f} " in stuck.detail and message in stuck.detail
    pids = noted(tmp_path, 3)
    until(lambda: not any(map(running, pids)))
    assert scored(pool, ["3"]) == [Score(3, {})]


def test_a_long_response_never_blocks_on_a_stopped_worker(pool_of, monkeypatch):
    monkeypatch.setattr(waiting, "GRACE_SECONDS", 1)
    pool = pool_of(workers=1)
    [worker] = scored(pool, ["os.getppid()"])
    os.kill(int(worker.value), signal.SIGSTOP)
    stuck, good = scored(pool, ["1" + " " * 20_000_000, "2"])
    assert (stuck.status, good) == ("timeout", Score(2, {}))
    assert not running(int(worker.value))


def test_a_suspension_is_off_the_clock(monkeypatch):
    readings = iter([0, 0.5, 3600.5, 3600.75])
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: next(readings)))
    stopwatch = waiting.Stopwatch()
    assert [stopwatch.read() for _ in range(3)] == [0.5, 1.5, 1.75]


EDITED = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from lab.tens import TENS

def total():
    from .units import UNITS
    return 100 + TENS + UNITS

def score(solution_str):
    if solution_str == "spawn":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(total).result()
    return eval(solution_str)
"""


@pytest.mark.parametrize("reference", ["lab/judge.py:score", "lab.judge:score"])
def test_workers_run_the_code_that_the_pool_began_with(pool_of, tmp_path, monkeypatch, reference):
    files = {"__init__": "", "judge": EDITED, "tens": "TENS = 20", "units": "UNITS = 3"}
    folder = tmp_path / "lab"
    folder.mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    pool = pool_of(function=reference, workers=1)
    for name in files:
        (folder / f"{name}.py").write_text("raise SystemExit('edited')")
    responses = ["total()", "os._exit(1)", "total()", "spawn", "1 / 0"]
    first, _, second, spawned, failed = scored(pool, responses)
    assert first == second == spawned == Score(123, {})
    assert "return eval(solution_str)" in failed.detail


def test_a_spawned_process_finds_the_reward_and_outlasts_its_removal(pool_of, tmp_path):
    files = {"judge": EDITED.replace("lab.", ""), "tens": "TENS = 40", "units": "UNITS = 5"}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    pool = pool_of(function=f"{tmp_path}/judge.py:score", workers=1)
    for name in files:
        (tmp_path / f"{name}.py").unlink()
    assert scored(pool, ["spawn"]) == [Score(145, {})]


def test_pools_share_the_cores():
    cores = len(os.sched_getaffinity(0))
    assert RewardPool(Reward(), share=cores + 1).size == 1
    assert RewardPool(Reward()).size == min(max(cores - 1, 1), 32)


def test_too_many_failures_stop_the_run():
    failed = [Score(0, {}, "error", "first"), *[Score(0, {}, "nan", "later")] * 2]
    check_failures([], 0, Reward(max_failed_share=0))
    check_failures(failed, 30, Reward(max_failed_share=0.1))
    with pytest.raises(RunError, match=r"(?s)3 of 29 .*\(2 nan, 1 error\).*first$"):
        check_failures(failed, 29, Reward(max_failed_share=0.1))
