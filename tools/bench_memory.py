"""The memory plan beside real runs on one 80 GB card. Exit status 1 if a check fails.

    python tools/bench_memory.py DIR [--run NAME ...]

Runs leave their records in DIR/runs, and the table has whatever is there, against today's plan.
A phase must be planned within 10% of its peak and at most 3% under it, and the host within 15%.
For a run that saves, the plan with all of its staging is only an upper limit.
Replays have responses of full length, and validate briefly so that the engine takes part.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import tail_workload

from megarl.cluster.layout import Layout
from megarl.config.load import load_config
from megarl.data.files import read_jsonl
from megarl.data.sample import Key, Sample
from megarl.data.sample_files import replay_record, write_records
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB, Hardware, usual_card
from megarl.memory.host import TOKEN_HOST, save_staging
from megarl.memory.plan import choose
from megarl.memory.workload import read_workload

EAGER = "rollout.vllm={enforce_eager: true, disable_custom_all_reduce: true}"
LIMITS = {"host": (0.85, 1.15), "host with staging": (1, float("inf"))}
HOST_NOISE = 64 * 2**20  # allowed between two runs
# Takes all of the card but 40 GB, with its own context, until its input closes.
BALLAST = """import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 40 * 10**9, dtype=torch.uint8, device="cuda")
print(flush=True); sys.stdin.read()"""


class Setting(NamedTuple):
    shape: str
    tokens: int
    samples: int
    memory: str  # tokens in a pack, recompute, offload, whether the engine sleeps, KV GiB. "": auto
    more: tuple[str, ...] = ()
    ranks: int = 1


SETTINGS = {
    "plain": Setting("0.5B", 2048, 16, "4736 none none false 1"),
    "plain-x10": Setting("0.5B", 2048, 160, "4736 none none false 1"),
    "critic": Setting("0.5B", 8192, 4, "8512 selective all true 4", ("algorithm.name=ppo", EAGER)),
    "tp2": Setting(
        "0.5B",
        4096,
        4,
        "4416 none gradients false 0.5",
        ("parallel.tp=2", "rollout.tp=2", EAGER),
        2,
    ),
    "pp2": Setting(
        "0.5B", 4096, 8, "4416 none none false 0.5", ("parallel.pp=2", EAGER, "run.save_every=1"), 2
    ),
    "host-step": Setting(
        "1.5B", 16384, 2, "16704 selective all true 6", ("memory.optimizer_step=host", EAGER)
    ),
    "cp2": Setting(
        "1.5B", 24576, 2, "24896 full [gradients,reference] true 2", ("parallel.cp=2", EAGER), 2
    ),
    "40GB": Setting(
        "1.5B", 24576, 8, "", ("rollout.samples_per_prompt=4", "rollout.prompts_per_step=2")
    ),
    "7B": Setting(
        "7B", 2048, 64, "", ("rollout.samples_per_prompt=64", "rollout.prompts_per_step=1")
    ),
}


def command(name: str, root: Path) -> list[str]:
    setting, run = SETTINGS[name], root / "runs" / name
    work = root / (setting.shape + "-long" * (name == "40GB"))
    if not (work / "recipe.yaml").exists():
        tail_workload.write(work, setting.shape, stop_words=4 if name == "40GB" else None)
    keys = ("tokens_per_microbatch", "recompute", "offload", "engine_sleep", "kv_cache_gib")
    values = setting.memory.split() or ["auto"] * len(keys)
    overrides = [f"memory.{key}={value}" for key, value in zip(keys, values, strict=True)]
    overrides += [
        f"rollout.max_response_tokens={setting.tokens}",
        "reward.workers=2",
        "run={steps: 2, resume: false}",
    ]
    if setting.memory:
        random, shape = np.random.default_rng(0), (setting.samples, 320 + setting.tokens)
        blank = np.zeros(setting.tokens, np.float32), np.zeros(1, np.int32)
        samples = [
            Sample(Key(i // 2, i % 2), ids[:320], ids[320:], *blank, "length", i % 2)
            for i, ids in enumerate(random.integers(tail_workload.VOCAB, size=shape))
        ]
        (replay := run / "replay").mkdir(parents=True, exist_ok=True)
        for step in (1, 2):
            write_records(replay / f"step_{step}.jsonl", map(replay_record, samples))
        overrides += [f"rollout.replay={replay}", f"data.val={work}/prompts.parquet"]
        overrides += ["eval={max_response_tokens: 4, before_training: false}", "memory.check=false"]
        overrides += [
            f"rollout.prompts_per_step={setting.samples // 2}",
            "rollout.samples_per_prompt=2",
        ]
        overrides += ["algorithm.prompts_per_update=null"]
    launcher = [str(Path(__file__).with_name("ranks_on_one_gpu.sh")), str(setting.ranks)]
    train = ["-m", "megarl", "train", str(work / "recipe.yaml"), f"run.dir={run}"]
    return [
        *(launcher if setting.ranks > 1 else [sys.executable]),
        *train,
        *overrides,
        *setting.more,
    ]


def measure(name: str, root: Path) -> None:
    """The host's figure is the largest sum of resident memory over the run's processes."""
    arguments, ballast, host = command(name, root), None, 0
    (run := root / "runs" / name).mkdir(parents=True, exist_ok=True)
    if name == "40GB":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ballast = subprocess.Popen([sys.executable, "-c", BALLAST], **pipes)
        ballast.stdout.readline()
    with (run / "log").open("w") as log, psutil.Popen(arguments, stdout=log, stderr=log) as process:
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                if (run / "metrics.jsonl").exists():  # by now, vLLM has compiled
                    host = max(host, sum(member.memory_info().rss for member in family))
                    (run / "host").write_text(str(host))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
    if ballast:
        ballast.communicate()
    if process.returncode:
        sys.exit(f"{name} failed: see {log.name}")


def compare(name: str, root: Path) -> dict[str, tuple[float, float]]:
    """Planned and measured GiB."""
    setting, run = SETTINGS[name], root / "runs" / name
    config = load_config(str(run / "config.yaml"))
    records = [record for _, record in read_jsonl(run / "metrics.jsonl")]
    (model := run / "model").mkdir(exist_ok=True)  # so that the records are all that this needs
    (model / "config.json").write_text(json.dumps(tail_workload.model_config(setting.shape)))
    config = config.replace(model={"path": str(model)})
    hardware = Hardware(setting.ranks, 80 * GIB, usual_card(80 * GIB), per_node=1)
    plan = choose(read_workload(config), hardware, [Layout.of(config, setting.ranks)])
    found = {}
    if max(record["response_length/max"] for record in records) < setting.tokens:
        sys.exit(f"{name} had no response of {setting.tokens} tokens.")
    for phase, parts in plan.gpu[0].items():
        peaks = [record[tag] for record in records if (tag := f"memory/{phase}_gib") in record]
        if peaks or phase != "checkpoint":
            found[phase] = total(parts) / GIB, max(peaks)
    host = json.loads((run / "host").read_text())
    planned, staging = (
        setting.ranks * x / GIB for x in (total(plan.host), save_staging(plan.setup))
    )
    if "checkpoint" in found:  # how much of a save is staged depends on the disk
        return found | {"host with staging": (planned + staging, host / GIB)}
    return found | {"host": (planned, host / GIB)}


def stays_flat(root: Path) -> bool:
    """Needs no GPU."""
    train = [
        "-m",
        "megarl",
        "train",
        "tiny",
        "run.steps=300",
        "run.resume=false",
        f"run.dir={root / 'runs/tiny'}",
    ]
    subprocess.run([sys.executable, *train], check=True, stdout=subprocess.DEVNULL)
    records = {r["step"]: r for _, r in read_jsonl(root / "runs/tiny/metrics.jsonl")}
    early, late = (1024 * records[step]["perf/cpu_memory_used_gb"] for step in (20, 300))
    print(f"tiny: the host's peak is {early:.0f} MiB at step 20, and {late:.0f} at step 300")
    return late < 1.02 * early


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*SETTINGS, "tiny"]
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", nargs="*", choices=names, default=names)
    args = parser.parse_args()
    root, failed = args.folder.resolve(), False
    for name in args.run:
        if name == "tiny":
            failed |= not stays_flat(root)
        else:
            measure(name, root)
    results = {n: compare(n, root) for n in SETTINGS if (root / "runs" / n / "host").exists()}
    for name, found in results.items():
        cells = []
        for phase, (planned, measured) in found.items():
            low, high = LIMITS.get(phase, (0.97, 1.10))
            failed |= (missed := not low <= planned / measured <= high)
            error = f"{planned / measured - 1:+.1%}" + " MISS" * missed
            cells.append(f"{phase} {planned:.1f}/{measured:.1f} ({error})")
        print(f"{name:10}", *cells, sep="  ")
    if {"plain", "plain-x10"} <= results.keys():
        one, ten = (
            max(m for k, (_, m) in results[n].items() if k != "host")
            for n in ("plain", "plain-x10")
        )
        more = results["plain-x10"]["host"][1] - results["plain"]["host"][1]
        print(f"ten times the samples: GPU peak {ten / one - 1:+.2%}, host {more * 1024:+.0f} MiB")
        added = 9 * SETTINGS["plain"].samples * (320 + SETTINGS["plain"].tokens)
        failed |= ten > 1.02 * one or more * GIB > TOKEN_HOST * added + HOST_NOISE
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
