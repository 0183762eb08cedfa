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
# The least and the most that the plan may be, as a multiple of what is measured.
PHASE_LIMITS = (0.97, 1.10)
HOST_LIMITS = {"host": (0.85, 1.15), "host with staging": (1, float("inf"))}
PROMPT_TOKENS = 320
MEMORY_KEYS = ("tokens_per_microbatch", "recompute", "offload", "engine_sleep", "kv_cache_gib")
HOST_NOISE = 64 * 2**20  # allowed between two runs
# Takes all of the card but 40 GB, with its own context, until its input closes.
BALLAST = """import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 40 * 10**9, dtype=torch.uint8, device="cuda")
print(flush=True); sys.stdin.read()"""


class Setting(NamedTuple):
    """One run of the benchmark."""

    shape: str
    tokens: int  # in a response
    samples: int
    memory: str  # the values of MEMORY_KEYS, for a replay. Empty: all auto, with real generation
    overrides: tuple[str, ...] = ()
    ranks: int = 1


class Peak(NamedTuple):
    """GiB at the height of a phase, or on the host."""

    planned: float
    measured: float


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
    """Writes what a run needs, and returns the command that trains it."""
    setting = SETTINGS[name]
    run = root / "runs" / name
    long_responses = name == "40GB"
    workload = root / (f"{setting.shape}-long" if long_responses else setting.shape)
    if not (workload / "recipe.yaml").exists():
        tail_workload.write(workload, setting.shape, stop_words=4 if long_responses else None)
    values = setting.memory.split() or ["auto"] * len(MEMORY_KEYS)
    overrides = [f"memory.{key}={value}" for key, value in zip(MEMORY_KEYS, values, strict=True)]
    overrides += [
        f"rollout.max_response_tokens={setting.tokens}",
        "reward.workers=2",
        "run={steps: 2, resume: false}",
    ]
    if setting.memory:
        write_replay(run / "replay", setting)
        overrides += [
            f"rollout.replay={run / 'replay'}",
            f"data.val={workload}/prompts.parquet",
            "eval={max_response_tokens: 4, before_training: false}",
            "memory.check=false",
            f"rollout.prompts_per_step={setting.samples // 2}",
            "rollout.samples_per_prompt=2",
            "algorithm.prompts_per_update=null",
        ]
    launcher = [sys.executable]
    if setting.ranks > 1:
        launcher = [str(Path(__file__).with_name("ranks_on_one_gpu.sh")), str(setting.ranks)]
    train = ["-m", "megarl", "train", str(workload / "recipe.yaml"), f"run.dir={run}"]
    return [*launcher, *train, *overrides, *setting.overrides]


def write_replay(folder: Path, setting: Setting) -> None:
    """Writes two steps of random samples of full length, in groups of two."""
    shape = (setting.samples, PROMPT_TOKENS + setting.tokens)
    logprobs = np.zeros(setting.tokens, np.float32)
    versions = np.zeros(1, np.int32)
    samples = []
    for index, ids in enumerate(np.random.default_rng(0).integers(tail_workload.VOCAB, size=shape)):
        key = Key(*divmod(index, 2))
        prompt, response = np.split(ids, [PROMPT_TOKENS])
        samples.append(Sample(key, prompt, response, logprobs, versions, "length", index % 2))
    folder.mkdir(parents=True, exist_ok=True)
    for step in (1, 2):
        write_records(folder / f"step_{step}.jsonl", map(replay_record, samples))


def measure(name: str, root: Path) -> None:
    """Trains one run, and records the largest sum of its processes' resident memory."""
    arguments = command(name, root)
    run = root / "runs" / name
    run.mkdir(parents=True, exist_ok=True)
    host = 0
    ballast = None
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


def compare(name: str, root: Path) -> dict[str, Peak]:
    """A finished run's peaks beside today's plan: each phase's on the GPU, and the host's."""
    setting = SETTINGS[name]
    run = root / "runs" / name
    config = load_config(str(run / "config.yaml"))
    records = [record for _, record in read_jsonl(run / "metrics.jsonl")]
    model = run / "model"  # written here, so that the records are all that this needs
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(tail_workload.model_config(setting.shape)))
    config = config.replace(model={"path": str(model)})
    hardware = Hardware(setting.ranks, 80 * GIB, usual_card(80 * GIB), per_node=1)
    plan = choose(read_workload(config), hardware, [Layout.of(config, setting.ranks)])
    if max(record["response_length/max"] for record in records) < setting.tokens:
        sys.exit(f"{name} had no response of {setting.tokens} tokens.")
    peaks = {}
    for phase, parts in plan.gpu[0].items():
        tag = f"memory/{phase}_gib"
        measured = [record[tag] for record in records if tag in record]
        if measured or phase != "checkpoint":
            peaks[phase] = Peak(total(parts) / GIB, max(measured))
    host = json.loads((run / "host").read_text()) / GIB
    planned = setting.ranks * total(plan.host) / GIB
    if "checkpoint" in peaks:  # how much of a save is staged depends on the disk
        staging = setting.ranks * save_staging(plan.setup) / GIB
        peaks["host with staging"] = Peak(planned + staging, host)
    else:
        peaks["host"] = Peak(planned, host)
    return peaks


def plan_holds(name: str, peaks: dict[str, Peak]) -> bool:
    """Prints a run's row, and returns whether all its peaks are within their limits."""
    holds = True
    cells = []
    for phase, (planned, measured) in peaks.items():
        low, high = HOST_LIMITS.get(phase, PHASE_LIMITS)
        error = f"{planned / measured - 1:+.1%}"
        if not low <= planned / measured <= high:
            holds = False
            error += " MISS"
        cells.append(f"{phase} {planned:.1f}/{measured:.1f} ({error})")
    print(f"{name:10}", *cells, sep="  ")
    return holds


def ignores_batch_size(plain: dict[str, Peak], tenfold: dict[str, Peak]) -> bool:
    """Whether ten times the samples cost the GPU nothing, and the host only their tokens."""

    def gpu_peak(peaks: dict[str, Peak]) -> float:
        return max(peak.measured for phase, peak in peaks.items() if phase != "host")

    gpu_ratio = gpu_peak(tenfold) / gpu_peak(plain)
    host_gib = tenfold["host"].measured - plain["host"].measured
    print(f"ten times the samples: GPU peak {gpu_ratio - 1:+.2%}, host {host_gib * 1024:+.0f} MiB")
    added_tokens = 9 * SETTINGS["plain"].samples * (PROMPT_TOKENS + SETTINGS["plain"].tokens)
    return gpu_ratio <= 1.02 and host_gib * GIB <= TOKEN_HOST * added_tokens + HOST_NOISE


def stays_flat(root: Path) -> bool:
    """Whether the host's memory stays level over 300 steps of `tiny`. Needs no GPU."""
    run = root / "runs/tiny"
    train = [sys.executable, "-m", "megarl", "train", "tiny"]
    settings = ["run.steps=300", "run.resume=false", f"run.dir={run}"]
    subprocess.run([*train, *settings], check=True, stdout=subprocess.DEVNULL)
    records = {record["step"]: record for _, record in read_jsonl(run / "metrics.jsonl")}
    early = 1024 * records[20]["perf/cpu_memory_used_gb"]
    late = 1024 * records[300]["perf/cpu_memory_used_gb"]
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
    root = args.folder.resolve()
    passed = []
    for name in args.run:
        if name == "tiny":
            passed.append(stays_flat(root))
        else:
            measure(name, root)
    measured = [name for name in SETTINGS if (root / "runs" / name / "host").exists()]
    results = {name: compare(name, root) for name in measured}
    for name, peaks in results.items():
        passed.append(plan_holds(name, peaks))
    if "plain" in results and "plain-x10" in results:
        passed.append(ignores_batch_size(results["plain"], results["plain-x10"]))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
