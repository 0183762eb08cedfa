"""Real Ray on loopback: one cluster of two nodes, which declare 3 and 2 GPUs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from megarl.cluster.local import free_port
from megarl.cluster.ray_connect import QUIET, quiet_home
from tests.support.launchers import launched, outcome, survivors
from tests.support.processes import environment, megarl, python, read_jsonl

# The GPUs' names are those of no card, so ranks that train do so on the CPU.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
os.environ["RAY_worker_niceness"] = "0"
cluster = Cluster(enable_token_auth=False)
for gpus in ("99,100,101", "97,98"):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    cluster.add_node(num_cpus=0, num_gpus=gpus.count(",") + 1, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""
DRIVER = """
from megarl.cluster import launch
from megarl.cluster.ray_connect import connect
launch.LAST_WORDS_SECONDS = 0.3
with connect("auto"):
    from megarl.cluster.ray_launch import run_on_ray
    status = run_on_ray(count, 2, arguments, {})
sys.exit(status)
"""
PRIVATE = """
import json, os, sys
from megarl.cluster.ray_connect import connect
with connect(None, gpus=[2, 0]) as address:
    import ray
    seen = lambda: [os.environ[name] for name in ("HOME", "CUDA_VISIBLE_DEVICES")]
    actor = ray.remote(num_gpus=2)(type("Actor", (), {"seen": lambda _: seen()})).remote()
    print(json.dumps([address, seen(), ray.get(actor.seen.remote())]), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return QUIET | quiet_home(tmp_path_factory.mktemp("home")) | {"RAY_AUTH_MODE": "disabled"}


@pytest.fixture(scope="module")
def cluster(quiet):
    """The variables with which `auto` finds it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {k: v for k, v in environment(**quiet).items() if k != "WORLD_SIZE"}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield quiet | {"RAY_ADDRESS": address}


def on_ray(cluster, *parts, cwd=None, **env):
    return launched(DRIVER, *parts, env=environment(**cluster, **env), cwd=cwd)


def test_ranks_are_placed_by_node_heard_in_whole_lines_and_left_to_save(cluster, tmp_path):
    show = "CUDA_VISIBLE_DEVICES LOCAL_RANK LOCAL_WORLD_SIZE WORLD_SIZE RAY_ADDRESS NCCL_X SECRET"
    env = {"MEGARL_SHOW": show, "NCCL_X": "a 'b'", "SECRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    with on_ray(cluster, *["talk"] * 3, "save=1", cwd=tmp_path, **env) as (driver, ranks):
        driver.terminate()
        assert outcome(driver) == (143, 4, "a line \xff in two halves\n" * 150)
    gpus = [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks]
    assert gpus[0] == gpus[1] != gpus[2] == gpus[3]
    assert set(gpus) - {"99,100", "99,101", "100,101"} == {"97,98"}
    for number, rank in enumerate(ranks):
        expected = [str(number % 2), "2", "4", cluster["RAY_ADDRESS"], "a 'b'", None, str(tmp_path)]
        assert [rank[name] for name in (*show.split()[1:], "cwd")] == expected


def test_a_dead_actor_ends_the_job(cluster):
    with on_ray(cluster, "parent", "idle") as (driver, ranks):
        os.kill(ranks[1]["above"], signal.SIGKILL)
        status, saves, text = outcome(driver)
        assert (status, saves) == (1, 0) and "error: Ray lost rank 1, on 127.0.0.1" in text


def test_a_killed_driver_leaves_no_process(cluster):
    with on_ray(cluster, "idle", "idle") as (driver, ranks):
        driver.kill()
        assert survivors([rank["above"] for rank in ranks]) == []


@pytest.mark.slow
def test_a_verl_command_trains_as_it_does_on_one_rank(cluster, tmp_path):
    keys = """
        actor_rollout_ref.model.path=builtin:tiny data.train_files=builtin:parity/train
        data.train_batch_size=8 data.max_response_length=4 algorithm.adv_estimator=grpo
        actor_rollout_ref.rollout.n=4 trainer.logger=console trainer.total_training_steps=1
        trainer.nnodes=2 rollout.tp=1
    """.split()  # noqa: SIM905
    command = ["-m", "megarl", "verl", *keys, "run.dir=ray run"]
    done = python(*command, "--ray=auto", "--nproc=2", cwd=tmp_path, **cluster)
    assert done.returncode == 0, done.stderr
    assert "has 16 trainer GPU(s), but 2 rank(s) will train" in done.stderr
    assert "DP2" in done.stdout and done.stdout.count("step 1/1") == 1
    megarl("verl", *keys, f"run.dir={tmp_path}/one")
    ray, one = (read_jsonl(tmp_path / name / "metrics.jsonl")[-1] for name in ("ray run", "one"))
    assert ray["actor/grad_norm"] == pytest.approx(one["actor/grad_norm"], rel=2e-3) != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nproc=6", "has 5 GPU(s), on 2 node(s): too few for 6"),
        ("--nproc=4 rollout.tp=4", "as 3 + 2. Tensor parallelism keeps each 4 ranks on one node"),
    ],
)
def test_what_the_cluster_cannot_hold_is_refused(cluster, arguments, message):
    done = python("-m", "megarl", "train", "tiny", "--ray=auto", *arguments.split(), **cluster)
    assert done.returncode == 2 and message in done.stderr, done.stderr


def test_a_wrong_address_a_launcher_or_no_ray_is_refused(quiet):
    command = ["-m", "megarl", "train", "tiny", f"--ray=127.0.0.1:{free_port()}"]
    hide = "import sys; sys.modules['ray'] = None; from megarl.cli import main; main()"
    for done, message in (
        (python(*command, **quiet), "no Ray cluster answers at 127.0.0.1"),
        (python(*command, **quiet, WORLD_SIZE="1"), "Under torchrun, leave it out"),
        (python("-c", hide, *command[2:], **quiet), "pip install 'ray"),
    ):
        assert done.returncode == 2 and message in done.stderr, done.stderr


def test_a_private_ray_listens_on_loopback_and_dies_with_its_starter(quiet):
    env = environment(**quiet, CUDA_VISIBLE_DEVICES="97,98,99")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PRIVATE], env=env, **pipes) as starter:
        address, own, (home, gpus) = json.loads(starter.stdout.readline())
        family = psutil.Process(starter.pid).children(recursive=True)
        sockets, reporters = [], []
        for process in family:
            with suppress(psutil.NoSuchProcess):  # Ray also starts some that end at once
                sockets += process.net_connections()
                reporters += [process.environ()] * ("dashboard.py" in " ".join(process.cmdline()))
        (reporter,) = reporters
        assert os.listdir(reporter["HOME"]) == ["ray_bootstrap_config.yaml"]
        starter.kill()
    assert address.startswith("127.0.0.1:") and own == [quiet["HOME"], "97,98,99"]
    assert (home, set(gpus.split(","))) == (quiet["HOME"], {"97", "99"})
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    assert os.listdir(quiet["HOME"]) == ["ray_bootstrap_config.yaml"]
    assert survivors([process.pid for process in family], 30) == []  # alone, some take 60 s
    assert not os.path.exists(reporter["HOME"])
