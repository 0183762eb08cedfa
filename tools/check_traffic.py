"""Trains a split run across network namespaces, and counts its samples' bytes at the interfaces.

Each trainer rank has a namespace, and the two replicas share one more. The count runs from the
start of a step until its samples are packed, so it has no weights or gradients. It fails if rank 0
carries over 1.5 times the mean rank's bytes, or if the routes didn't leave the replicas' interface.

Ray stays on the loopback of rank 0's namespace, so its supervising messages aren't counted. The
namespaces reach no network, and end with this process. It needs root, and Debian's iproute2.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = str(Path(__file__).resolve())
MOST = 1.5  # of the mean rank's bytes, on rank 0
PROMPTS = 24
PROMPT_TOKENS = 256
ROUTE_BYTES = 8  # for each token of builtin:tiny-moe
REWARD = "def compute_score(solution_str, **_):\n    return len(solution_str)\n"
SETTINGS = [
    "model.path=builtin:tiny-moe",
    f"data={{train: [rows.jsonl], val: [], max_prompt_tokens: {2 * PROMPT_TOKENS}}}",
    f"rollout={{gpus: 2, prompts_per_step: {PROMPTS}, max_response_tokens: 8}}",
    "reward={function: reward.py, workers: 1}",
    "run={dir: run, steps: 2, save_every: 0}",
]


def ip(command: str) -> str:
    return subprocess.check_output(["ip", *command.split()], text=True)


def node_names(ranks: int) -> list[str]:
    return [*(f"rank{rank}" for rank in range(ranks)), "replicas"]


def connect(nodes: list[str]) -> None:
    """Makes a namespace for each node, with its `eth0` on one bridge."""
    os.makedirs("/run/netns", exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run/netns"], check=True)
    ip("link add switch up type bridge")
    for number, node in enumerate(nodes, 1):
        ip(f"netns add {node}")
        ip(f"link add port{number} up master switch type veth peer eth0 netns {node}")
        ip(f"-n {node} address add 10.77.0.{number}/24 dev eth0")
        ip(f"-n {node} link set eth0 up")
        ip(f"-n {node} link set lo up")


def read_counters(node: str) -> tuple[int, int]:
    """The bytes that a node has received and sent."""
    (link,) = json.loads(ip(f"-n {node} -json -statistics link show eth0"))
    return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]


def run_rank() -> None:
    """Trains as usual, but puts the replicas in their namespace, and notes the counters."""
    from megarl.cli import main as command_line
    from megarl.monitor.monitor import Monitor
    from megarl.rollout.remote import site

    enter = "import os, sys; os.execvp('ip', ['ip', 'netns', 'exec', 'replicas', *sys.argv[1:]])"
    site._SERVER_ARGUMENTS[:0] = ["-c", enter, sys.executable]
    begin, add_batch = Monitor.begin, Monitor.add_batch

    def counters(monitor: Monitor) -> dict[str, tuple[int, int]]:
        world = monitor._world
        world.barrier()
        return world.from_first(lambda: {x: read_counters(x) for x in node_names(world.size)})

    def counting_begin(monitor: Monitor, step: int) -> None:
        begin(monitor, step)
        monitor.counters = counters(monitor)

    def counting_add_batch(monitor: Monitor, held: list, batch: object) -> None:
        record = {"before": monitor.counters, "after": counters(monitor)}
        record["tokens"] = int(batch.tokens.sum()) - len(batch)  # the last has no routes
        if monitor._world.rank == 0:
            Path("last_step.json").write_text(json.dumps(record))
        add_batch(monitor, held, batch)

    Monitor.begin, Monitor.add_batch = counting_begin, counting_add_batch
    sys.argv[1:] = ["train", "tiny", *SETTINGS]
    command_line()


def train(ranks: int) -> None:
    """Runs the ranks in the working directory, until they end."""
    chance = random.Random(0)
    prompts = ["".join(chance.choices("0123456789", k=PROMPT_TOKENS)) for _ in range(2 * PROMPTS)]
    rows = [json.dumps({"prompt": prompt, "answer": "even"}) for prompt in prompts]
    Path("rows.jsonl").write_text("\n".join(rows))
    Path("reward.py").write_text(REWARD)
    variables = os.environ | {
        "MASTER_ADDR": "10.77.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(ranks),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "eth0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "RAY_ADDRESS": "",
    }
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"rank{rank}", sys.executable, SCRIPT],
            env=variables | {"RANK": str(rank)},
        )
        for rank in range(ranks)
    ]
    if any(process.wait() for process in processes):
        sys.exit("FAIL: the run failed")


def judge(ranks: int) -> None:
    record = json.loads(Path("last_step.json").read_text())
    sent = {}
    carried = {}
    for node in node_names(ranks):
        pairs = zip(record["after"][node], record["before"][node], strict=True)
        received, sent[node] = (after - before for after, before in pairs)
        carried[node] = received + sent[node]
        print(f"{node:>8}: received {received:9,} bytes, sent {sent[node]:9,}")
    del carried["replicas"]
    ratio = carried["rank0"] / statistics.fmean(carried.values())
    routes = ROUTE_BYTES * record["tokens"]
    print(f"The routes are {routes:,} bytes. Rank 0 carried {ratio:.2f} times the mean rank's.")
    if ratio > MOST or sent["replicas"] < routes:
        sys.exit("FAIL")
    print("PASS")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2, help="of the trainer")
    ranks = parser.parse_args().ranks
    if os.geteuid():
        parser.error("it needs root, for its namespaces")
    if os.getpid() != 1:
        os.environ["PATH"] += ":/usr/sbin"
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", [*unshare, sys.executable, SCRIPT, *sys.argv[1:]])
    connect(node_names(ranks))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train(ranks)
        judge(ranks)


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank()
    else:
        main()
