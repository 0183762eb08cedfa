"""Real processes: the command line, and ranks.

Ranks fork from a server that has done the imports, which would cost each of them ten seconds.
"""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from megarl.cluster.local import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
_TIMEOUT = 1200 if torch.cuda.is_available() else 420  # fla-core compiles for minutes
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([] if torch.cuda.is_available() else ["tests.support.preload"])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))


def environment(**extra):
    return {k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK")} | extra


def python(*arguments, cwd=None, timeout=_TIMEOUT, **env):
    """A fresh interpreter."""
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    with subprocess.Popen(command, env=environment(**env), **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: a launcher must get to end its ranks
            out, err = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def launch(count, function, *arguments, timeout=_TIMEOUT):
    """Calls `function` on `count` ranks with torchrun's variables. The first failure ends all."""
    env = environment(**LOOPBACK, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    env["WORLD_SIZE"] = str(count)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("out", "err")]
        ranks = [
            _FORKS.Process(target=_rank, args=(str(r), env, logs, function, arguments))
            for r in range(count)
        ]
        for rank in ranks:
            rank.start()
        deadline, status = time.monotonic() + timeout, 0
        while (
            alive := [r.sentinel for r in ranks if r.is_alive()]
        ) and time.monotonic() < deadline:
            multiprocessing.connection.wait(alive, 0.2)
            if not status and (status := next((r.exitcode for r in ranks if r.exitcode), 0)):
                deadline = time.monotonic() + 5  # for the others to print what they know
        for rank in ranks:
            rank.kill()
            rank.join()
        status = status or next((r.exitcode for r in ranks if r.exitcode), 0)
        return subprocess.CompletedProcess(arguments, status, *(log.read_text() for log in logs))


def _rank(rank, env, logs, function, arguments):
    os.environ.clear()
    os.environ.update(env, RANK=rank, LOCAL_RANK=rank)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    torch.set_num_threads(max(1, torch.get_num_threads() // int(env["WORLD_SIZE"])))
    function(*arguments)


def megarl(*arguments, ranks=1, status=0, before=None):
    """The command line, on each rank. `before` runs first in each."""
    done = launch(ranks, _command_line, list(map(str, arguments)), before)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def _command_line(arguments, before):
    from megarl.cli import main

    if before:
        before()
    sys.argv[1:] = arguments
    main()


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def on_ranks(count, cases, folder):
    """Runs each `name: (function, arguments)` as function(world, **arguments) on every rank.

    Returns, for each name, the list of the ranks' results.
    """
    done = launch(count, run_cases, cases, folder)
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(count)]
    return {name: [results[name] for results in ranks] for name in cases}


def run_cases(cases, folder):
    from megarl.cluster.world import join_world

    results = {}
    with join_world() as world:
        for name, (function, arguments) in cases.items():
            print(f"rank {world.rank} begins {name}", flush=True)
            torch.manual_seed(world.rank)
            results[name] = function(world, **arguments)
            end_idle_threads()
        (folder / f"rank{world.rank}").write_bytes(pickle.dumps(results))


def end_idle_threads():
    """A dead model's cycles keep its process groups, whose threads wake 100 times a second each."""
    if len(os.listdir("/proc/self/task")) > 40:
        gc.collect()
