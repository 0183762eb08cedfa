"""The launchers as written out. tools/check_nodes.sh and tools/check_slurm.sh do real training."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from megarl.cli.launchers import launchers
from megarl.cluster.local import LOOPBACK, free_port
from megarl.cluster.signals import JOB_SIGNALS
from megarl.errors import InputError

ARGUMENTS = ["verl", "a b", "x=[1, 'y']", 'z="$$ ${local_rank} `id`"', "", "*", "--", "--n", "\\\n"]


@pytest.fixture
def start(tmp_path):
    """Starts a script in a folder where `-m megarl` is the stand-in."""
    launchers(tmp_path / "my launch")
    shutil.copy(Path(__file__).with_name("stand_in.py"), tmp_path / "megarl.py")
    base = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    base |= {"LOCAL_CACHE": tmp_path / "cache", "MASTER_PORT": free_port(), "NPROC_PER_NODE": 1}
    started = []

    def start(script, *arguments, **settings):
        env = {name: str(value) for name, value in (base | settings).items()}
        options = {"cwd": tmp_path, "env": env, "text": True, "stderr": subprocess.PIPE}
        started.append(psutil.Popen([tmp_path / "my launch" / script, *arguments], **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for member in [process, *process.children(recursive=True)]:
                member.kill()


def outcome(process):
    errors = process.communicate(timeout=120)[1]
    return process.returncode, errors


def two_nodes(start, nnodes, **settings):
    settings |= {"NNODES": nnodes, "MASTER_ADDR": "127.0.0.1"}
    return [start("torchrun.sh", *ARGUMENTS, NODE_RANK=node, **settings) for node in (1, 0)]


def test_two_nodes_agree_restart_after_a_crash_and_stop_on_one_signal(start, tmp_path):
    nodes = two_nodes(start, 2, PLAN="save wait", RESTARTS=1, INTERFACE="lo")
    while len(records := sorted(tmp_path.glob("runs/*/rank?-1"))) < 2:
        assert [node.poll() for node in nodes] == [None, None]
        time.sleep(0.05)
    ranks = [json.loads(path.read_text()) for path in records]
    assert [(rank["RANK"], rank["WORLD_SIZE"]) for rank in ranks] == [("0", "2"), ("1", "2")]
    for name in ("MASTER_ADDR", "MASTER_PORT", "MEGARL_RUN_DIR"):
        assert ranks[0][name] == ranks[1][name]
    for rank in ranks:
        assert rank["argv"] == ARGUMENTS
        assert rank.items() >= LOOPBACK.items()
        caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
        for name in (*caches, "FLASHINFER_WORKSPACE_BASE", "QUACK_CACHE_DIR"):
            assert Path(rank[name]).parent == tmp_path / "cache"

    for twin in two_nodes(start, 2):
        status, errors = outcome(twin)
        assert status == 2 and "already running" in errors

    # As SLURM does it: torchrun gets the signal too.
    agent = next(child for child in nodes[0].children() if "torchrun" in cmdline(child))
    for process in (agent, nodes[0]):
        process.send_signal(signal.SIGUSR1)
    assert [outcome(node)[0] for node in nodes] == [138, 138]
    for node in (0, 1):
        assert "saved 9" in (records[0].parent / f"launch/2.{node}").read_text()


def test_a_signal_to_a_script_saves_though_its_log_is_closed(start, tmp_path):
    script = start("torchrun.sh", "train", MEGARL_RUN_DIR="run", PLAN="wait")
    script.stderr.close()
    while not (tmp_path / "run/rank0-0").exists():
        assert script.poll() is None
        time.sleep(0.05)
    agent = next(child for child in script.children() if "torchrun" in cmdline(child))
    for process in (agent, script):
        process.send_signal(signal.SIGXCPU)
    assert script.wait(120) == 128 + signal.SIGXCPU
    assert "saved 9" in (tmp_path / "run/launch/1.0").read_text()


def test_ranks_that_were_interrupted_are_not_restarted(start):
    status, errors = outcome(start("torchrun.sh", "train", PLAN="interrupted done"))
    assert status == 130 and "the same command resumes" in errors


def test_the_scripts_stop_on_the_signals_that_megarl_does():
    folder = Path(__file__).parents[2] / "launch"
    show = f"source '{folder}/common.sh'; echo ${{STOP_SIGNALS[*]}}"
    in_shell = subprocess.run(["bash", "-c", show], capture_output=True, check=True).stdout
    assert list(map(int, in_shell.split())) == list(JOB_SIGNALS)
    assert runpy.run_path(str(folder / "node.py"))["STOP_SIGNALS"] == list(JOB_SIGNALS)


def cmdline(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def test_restarts_end_without_progress_and_after_bad_input(start, tmp_path):
    settings = {"RESTARTS": 1, "PLAN": "crash crash", "MASTER_PORT": free_port()}
    alone = start("torchrun.sh", "train", MEGARL_RUN_DIR="crashes", **settings)
    elastic = two_nodes(start, "2:2", MEGARL_RUN_DIR="refused", PLAN="input")
    assert [outcome(node)[0] for node in (alone, *elastic)] == [1, 2, 2]
    assert len(list(tmp_path.glob("crashes/launch/[0-9]*.0"))) == 2
    assert len(list(tmp_path.glob("refused/launch/[0-9]*.0"))) == 1


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ("tiny", {}, "train tiny"),
        ("train tiny --nproc=2", {}, "NPROC_PER_NODE"),
        ("train tiny", {"NNODES": "3:2"}, "MIN:MAX"),
        ("train tiny", {"NNODES": 2}, "MASTER_ADDR"),
        ("train tiny", {"NNODES": 2, "NODE_RANK": 2, "MASTER_ADDR": "127.0.0.1"}, "below"),
        ("train tiny", {"RESTARTS": "many"}, "RESTARTS"),
        ("train tiny", {"INTERFACE": "none0"}, "These have"),
        ("train tiny", {"PYTHON": "python0"}, "PYTHON"),
        ("train tiny", {"MEGARL_RUN_DIR": "megarl.py"}, "MEGARL_RUN_DIR"),
    ],
)
def test_bad_settings_are_refused(start, arguments, settings, cause):
    status, errors = outcome(start("torchrun.sh", *arguments.split(), **settings))
    assert status == 2 and cause in errors


SLURM = {
    "scontrol": """case "$1 $2" in
        "show job") echo "   Command=$PWD/my launch/torchrun.sbatch" ;;
        "show hostnames") printf 'a\\nb\\n' ;;
        "show node") echo "   NodeAddr=address-of-$3 NodeHostName=$3" ;;
        *) echo "scontrol $*" >&2 ;;
    esac""",
    "squeue": 'echo "$JOB_STATE"',
    "srun": 'echo "srun $MASTER_ADDR $*" >&2; echo "$LINE" >"$LAUNCH_STATE/1.0"; exit "$STATUS"',
}
RUNNING = "RUNNING None"


@pytest.mark.parametrize("template", ["torchrun.sbatch", "ray.sbatch"])
def test_when_a_job_is_requeued(start, tmp_path, template):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    copy = shutil.copy(tmp_path / "my launch" / template, tmp_path / "spooled")
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": 2, "REQUEUES": 1}
    starts = [
        ("done", 0, RUNNING, False),
        ("input", 1, RUNNING, False),
        ("saved 1", 143, "COMPLETING None", False),  # scancel
        ("stopped", 130, RUNNING, False),  # Ctrl-C
        ("saved 2", 138, RUNNING, True),
        ("failed", 1, RUNNING, True),
        ("saved 3", 143, "COMPLETING TimeLimit", True),
        ("saved 3", 1, RUNNING, True),
        ("saved 3", 1, RUNNING, False),
    ]
    for count, (line, status, state, requeued) in enumerate(starts):
        case = {"SLURM_RESTART_COUNT": count, "LINE": line, "STATUS": status, "JOB_STATE": state}
        code, errors = outcome(start(copy, "train", "tiny", **job, **case))
        assert ("scontrol requeue 7" in errors) == requeued, (count, errors)
        assert code == (2 if line == "input" else status)
        assert "srun address-of-a --ntasks=2 --ntasks-per-node=1 " in errors


def test_edits_are_replaced_only_on_request(tmp_path):
    launchers(tmp_path)
    launchers(tmp_path)
    edited, missing = tmp_path / "ray.sbatch", tmp_path / "node.py"
    original = edited.read_text()
    edited.write_text("mine")
    missing.unlink()
    with pytest.raises(InputError, match=r"ray\.sbatch.*--force"):
        launchers(tmp_path)
    assert edited.read_text() == "mine" and not missing.exists()
    launchers(tmp_path, force=True)
    assert edited.read_text() == original and missing.exists()
    with pytest.raises(InputError, match="can't be written"):
        launchers(edited)
