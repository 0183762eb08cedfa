"""Real processes: the command line, and many cases in one launch of several ranks."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**extra):
    kept = {k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK")}
    paths = filter(None, [str(ROOT), kept.get("PYTHONPATH")])
    return kept | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def python(*arguments, cwd=None, timeout=420, **env):
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    with subprocess.Popen(command, env=environment(**env), **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: a launcher must get to end its ranks
            out, err = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def megarl(*arguments, status=0, **options):
    done = python("-m", "megarl", *arguments, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def on_ranks(count, cases, folder):
    """Runs each `name: (function, arguments)` as function(world, **arguments) on every rank.

    Returns, for each name, the list of the ranks' results.
    """
    calls = {name: (f.__module__, f.__name__, arguments) for name, (f, arguments) in cases.items()}
    (folder / "calls").write_bytes(pickle.dumps(calls))
    launch = "import sys; from megarl.cluster.launch import run_ranks as r; "
    launch += f"sys.exit(r({count}, ['-m', {__name__!r}, sys.argv[1]]))"
    done = python("-c", launch, folder)
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(count)]
    return {name: [results[name] for results in ranks] for name in cases}


def _rank_main(folder):
    from megarl.cluster.world import join_world

    results = {}
    with join_world() as world:
        for name, (module, function, arguments) in pickle.loads(
            (folder / "calls").read_bytes()
        ).items():
            try:
                results[name] = getattr(importlib.import_module(module), function)(
                    world, **arguments
                )
            except Exception:
                print(f"case {name}, rank {world.rank}: {traceback.format_exc()}", flush=True)
                os._exit(1)
        (folder / f"rank{world.rank}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
