"""Trains across network namespaces, one for each rank, and counts bytes at their interfaces.

samples: a split run, whose two replicas share one more namespace. The count runs from the start of
a step until its samples are packed, so it has no weights or gradients. It fails if rank 0 carries
over 1.5 times the mean rank's bytes, or if the routes didn't leave the replicas' interface.

split-sync, colocated-sync: a run's second weight sync, to replicas of two ranks. It fails if an
engine rank receives over 1.2 times its half of the model. The embedded engine stands in for vLLM:
it is sent vLLM's parts of the dense tensors, and so can't generate.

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
from typing import Any

SCRIPT = str(Path(__file__).resolve())
MOST = 1.5  # of the mean rank's bytes, on rank 0
MOST_OF_SHARD = 1.2
ENGINE_TP = 2
PROMPTS = 24
PROMPT_TOKENS = 256
ROUTE_BYTES = 8  # for each token of builtin:tiny-moe
REWARD = "def compute_score(solution_str, **_):\n    return len(solution_str)\n"
SETTINGS = [
    "model.path=builtin:tiny-moe",
    f"data={{train: [rows.jsonl], val: [], max_prompt_tokens: {2 * PROMPT_TOKENS}}}",
    f"rollout={{prompts_per_step: {PROMPTS}, max_response_tokens: 8}}",
    "reward={function: reward.py, workers: 1}",
    "run={dir: run, steps: 2, save_every: 0}",
]
SETTINGS_OF_CHECK = {
    "samples": "rollout.gpus=2",
    "split-sync": f"rollout.gpus={ENGINE_TP} rollout.tp={ENGINE_TP} parallel.tp={{ranks}}",
    "colocated-sync": f"rollout.tp={ENGINE_TP} parallel.pp={{ranks}}",
}
Counters = dict[str, tuple[int, int]]


def ip(command: str) -> str:
    return subprocess.check_output(["ip", *command.split()], text=True)


def node_names(check: str, ranks: int) -> list[str]:
    engines = {"samples": 1, "split-sync": ENGINE_TP, "colocated-sync": 0}[check]
    return [*(f"rank{rank}" for rank in range(ranks)), *(f"engine{n}" for n in range(engines))]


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


def all_counters(world: Any, nodes: list[str]) -> Counters:
    """Read while no rank sends. All ranks call it."""
    world.barrier()
    return world.from_first(lambda: {node: read_counters(node) for node in nodes})


def run_rank(options: argparse.Namespace) -> None:
    """Trains as usual, but puts the replicas in their namespaces, and notes the counters."""
    from megarl.cli import main as command_line
    from megarl.rollout.remote import site

    site._SERVER_ARGUMENTS[:] = [SCRIPT, f"--ranks={options.ranks}", "--enter"]
    count = count_samples if options.check == "samples" else count_sync
    count(node_names(options.check, options.ranks))
    own = SETTINGS_OF_CHECK[options.check].format(ranks=options.ranks).split()
    sys.argv[1:] = ["train", "tiny", *SETTINGS, *own, *options.settings]
    command_line()


def enter_namespace(options: argparse.Namespace) -> None:
    """Moves a replica's rank, which Ray has started beside rank 0, to its own host."""
    os.environ["MASTER_ADDR"] = f"10.77.0.{options.ranks + 1}"
    command = [sys.executable, SCRIPT, f"--serve={options.enter}"]
    os.execvp("ip", ["ip", "netns", "exec", f"engine{os.environ['RANK']}", *command])


def run_replica(channel: str) -> None:
    from megarl.engines.embedded import EmbeddedEngine
    from megarl.rollout.remote import server

    EmbeddedEngine.holds = lambda *_: True  # or it would warn of the NaN around its parts
    sys.argv[1:] = [channel]
    server.main()


def count_samples(nodes: list[str]) -> None:
    from megarl.monitor.monitor import Monitor

    begin, add_batch = Monitor.begin, Monitor.add_batch

    def counting_begin(monitor: Monitor, step: int) -> None:
        begin(monitor, step)
        monitor.counters = all_counters(monitor._world, nodes)

    def counting_add_batch(monitor: Monitor, held: list, batch: object) -> None:
        record = {"before": monitor.counters, "after": all_counters(monitor._world, nodes)}
        tokens = int(batch.tokens.sum()) - len(batch)  # the last has no routes
        if monitor._world.rank == 0:
            Path("counts.json").write_text(json.dumps(record | {"bytes": ROUTE_BYTES * tokens}))
        add_batch(monitor, held, batch)

    Monitor.begin, Monitor.add_batch = counting_begin, counting_add_batch


def count_sync(nodes: list[str]) -> None:
    """Replaces the training loop by two syncs, of which the first makes the connections."""
    from megarl import runtime
    from megarl.reshard import engine_cuts

    cuts = engine_cuts.engine_cuts
    engine_cuts.engine_cuts = lambda spec, own: cuts(
        spec, own.model_copy(update={"engine": "vllm"})
    )

    def two_syncs(trainer: Any, *_: object) -> None:
        trainer.start(0)
        before = all_counters(trainer.world, nodes)
        trainer.sync_engine(1)
        record = {"before": before, "after": all_counters(trainer.world, nodes)}
        if trainer.world.rank == 0:
            Path("counts.json").write_text(json.dumps(record | {"bytes": trainer._model_bytes}))

    def resolve_and_replace(*arguments: Any) -> Any:
        resolved = resolve(*arguments)
        from megarl import loop  # only now that Megatron is patched

        loop.train = two_syncs
        return resolved

    resolve = runtime.resolve
    runtime.resolve = resolve_and_replace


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
            ["ip", "netns", "exec", f"rank{rank}", sys.executable, SCRIPT, *sys.argv[1:]],
            env=variables | {"RANK": str(rank)},
        )
        for rank in range(ranks)
    ]
    if any(process.wait() for process in processes):
        sys.exit("FAIL: the run failed")


def judge(check: str) -> None:
    record = json.loads(Path("counts.json").read_text())
    received = {}
    sent = {}
    for node, counters in record["after"].items():
        pairs = zip(counters, record["before"][node], strict=True)
        received[node], sent[node] = (after - before for after, before in pairs)
        print(f"{node:>8}: received {received[node]:9,} bytes, sent {sent[node]:9,}")
    if check == "samples":
        passes = judge_samples(received, sent, record["bytes"])
    else:
        passes = judge_sync(received, record["bytes"] // ENGINE_TP)
    if not passes:
        sys.exit("FAIL")
    print("PASS")


def judge_samples(received: dict[str, int], sent: dict[str, int], routes: int) -> bool:
    carried = {node: received[node] + sent[node] for node in sent if node.startswith("rank")}
    ratio = carried["rank0"] / statistics.fmean(carried.values())
    print(f"The routes are {routes:,} bytes. Rank 0 carried {ratio:.2f} times the mean rank's.")
    return ratio <= MOST and sent["engine0"] >= routes


def judge_sync(received: dict[str, int], shard: int) -> bool:
    """A colocated rank has some of its shard already. A split one must receive it all."""
    split = [count for node, count in received.items() if node.startswith("engine")]
    most = max(split or received.values()) / shard
    print(f"A shard is {shard:,} bytes. An engine rank received at most {most:.2f} times that.")
    return most <= MOST_OF_SHARD and all(count >= shard for count in split)


def check_in_namespaces(options: argparse.Namespace) -> None:
    if os.getpid() != 1:
        os.environ["PATH"] += ":/usr/sbin"
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", [*unshare, sys.executable, SCRIPT, *sys.argv[1:]])
    connect(node_names(options.check, options.ranks))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train(options.ranks)
        judge(options.check)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", nargs="?", choices=SETTINGS_OF_CHECK, default="samples")
    parser.add_argument("settings", nargs="*", help="of the run, such as rollout.sync_whole=true")
    parser.add_argument("--ranks", type=int, default=2, help="of the trainer")
    for channel_option in ("--enter", "--serve"):  # the two stages of a replica's start
        parser.add_argument(channel_option, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid():
        parser.error("it needs root, for its namespaces")
    if options.enter:
        enter_namespace(options)
    elif options.serve:
        run_replica(options.serve)
    elif "RANK" in os.environ:
        run_rank(options)
    else:
        check_in_namespaces(options)


if __name__ == "__main__":
    main()
