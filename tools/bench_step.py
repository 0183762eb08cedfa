"""A whole step of the 1.5B workload: megarl, verl and vLLM alone, one after another on one GPU.

    python tools/tail_workload.py DIR
    python tools/bench_step.py DIR [--run megarl partial vllm verl] [--chart FILE.png]

Each leaves its log and its figures in DIR/bench. The table has whatever is there, as medians
without the first step. `partial` is megarl with partial rollouts at staleness 2. Its steps vary, so
it has means, of its steady state: the steps that fill and drain the pipeline are left out.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from megarl.data.files import read_jsonl

PEERS = Path(__file__).parent / "peers"
SAMPLES_PER_STEP = 256
STALENESS, STEADY_STEPS = 2, 6
PARTIAL = [
    f"rollout={{max_staleness: {STALENESS}, keep_kv_cache: true}}",
    "memory={kv_cache_gib: 9, gpu_fraction: 0.98}",
    f"run.steps={2 * STALENESS + 1 + STEADY_STEPS}",
]
PAIRS = (("megarl", "verl"), ("partial", "verl"), ("partial", "megarl"))
PHASES = ("gen", "ref", "old_log_prob", "update_actor")


def run(name: str, workload: Path, steps: int, overrides: list[str]) -> None:
    folder = workload / "bench"
    out = folder / f"{name}.jsonl"
    out.unlink(missing_ok=True)
    train = [sys.executable, "-m", "megarl", "train", workload / "recipe.yaml"]
    train += [f"run={{steps: {steps}, resume: false}}", f"run.dir={folder / name}"]
    command = {
        "megarl": [*train, *overrides],
        "partial": [*train, *PARTIAL, *overrides],
        "vllm": [sys.executable, PEERS / "vllm_alone.py", workload, str(steps), out],
        "verl": [PEERS / "verl.sh", workload, str(steps), out],
    }[name]
    with (folder / f"{name}.log").open("w") as log:
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            sys.exit(f"{name} failed: see {log.name}")
    if name in ("megarl", "partial"):
        shutil.copy(folder / name / "metrics.jsonl", out)


def medians(path: Path) -> dict[str, float]:
    steps, records = [], [r.get("data", r) for _, r in read_jsonl(path)]  # verl nests its tags
    lengths = {"mean length": statistics.fmean(r["response_length/mean"] for r in records)}
    if path.stem == "partial":
        steady = records[STALENESS + 1 : -STALENESS]
        tags = {tag for record in steady for tag in record}
        records = [{}, {tag: statistics.fmean(r.get(tag) or 0 for r in steady) for tag in tags}]
    for record in records[1:]:
        tokens = SAMPLES_PER_STEP * record["response_length/mean"]
        step = {p: record[tag] for p in (*PHASES, "step") if (tag := f"timing_s/{p}") in record}
        step["generated tokens/s"] = tokens / step["gen"]
        if "step" in step:
            step["other"] = step["step"] - sum(step.get(phase, 0) for phase in PHASES)
            step["other %"] = 100 * step["other"] / step["step"]
            step["MFU %"] = 100 * record.get("perf/mfu/actor", float("nan"))
            step["response tokens/s"] = tokens / step["step"]
        steps.append(step | lengths)
    columns = steps[0] if steps else ()
    return {column: statistics.median(step[column] for step in steps) for column in columns}


def chart(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 1.3 + 0.45 * len(results)), dpi=110, layout="constrained")
    axes, left = figure.subplots(), [0.0] * len(results)
    for phase in (*PHASES, "other"):
        widths = [figures.get(phase, 0) for figures in results.values()]
        axes.barh(list(results), widths, left=left, label=phase)
        left = [a + b for a, b in zip(left, widths, strict=True)]
    axes.set(xlabel="seconds a step")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=5, loc="outside upper center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = ["megarl", "partial", "vllm", "verl"]
    parser.add_argument("workload", type=Path)
    parser.add_argument("--run", nargs="*", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--set", nargs="*", default=[], help="more settings for megarl")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if not (args.workload / "recipe.yaml").is_file() or args.steps < 2:
        parser.error("name a folder that tail_workload.py wrote, and take two steps or more.")
    (folder := args.workload / "bench").mkdir(exist_ok=True)
    for name in args.run:
        run(name, args.workload, args.steps, args.set)

    found = {n: medians(path) for n in names if (path := folder / f"{n}.jsonl").exists()}
    results = {name: figures for name, figures in found.items() if figures}
    print(f"{'':20}", *(f"{name:>10}" for name in results))
    for column in {column: None for figures in results.values() for column in figures}:
        cells = (f"{r[column]:10,.2f}" if column in r else " " * 10 for r in results.values())
        print(f"{column:20}", *cells)
    trained = [(a, b, "response tokens/s") for a, b in PAIRS]
    for ours, peer, rate in (*trained, ("megarl", "vllm", "generated tokens/s")):
        if {ours, peer} <= results.keys():
            print(f"{ours} has {results[ours][rate] / results[peer][rate]:.2f}x {peer}'s {rate}")
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
