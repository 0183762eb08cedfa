"""A whole step of a tail workload: megarl, verl and vLLM alone, one after another on one GPU.

    python tools/tail_workload.py DIR [--shape MoE | --shape 7B --lora 32 | --turns]
    python tools/bench_step.py DIR [--run megarl portable partial vllm verl ...] [--chart FILE.png]

Each leaves its log and its figures in DIR/bench. The table has whatever is there, as medians
without the first step. `partial` is megarl with partial rollouts at staleness 2, and `verl_async`
is verl's colocate_async mode. Their steps vary, so they have means over their steady state, without
the steps that fill and drain the pipeline. `portable` is megarl with rollout.engine=vllm_portable.

With turns, the rates count sampled tokens alone, and `waiting %` is the share of a step in which
the engine has nothing to do but wait for the environment. vLLM alone plays no turns.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import yaml

from megarl.data.files import read_jsonl

PEERS = Path(__file__).parent / "peers"
SAMPLES_PER_STEP = 256
# An observation's 200 tokens, and the markers and roles that verl puts around it.
VERL_INSERTED_TOKENS = 219
STALENESS = 2
STEADY_STEPS = 6
PARTIAL = [
    f"rollout={{max_staleness: {STALENESS}, keep_kv_cache: true}}",
    "memory.gpu_fraction=0.98",
    f"run.steps={2 * STALENESS + 1 + STEADY_STEPS}",
]
PARTIAL_CACHE = "memory.kv_cache_gib=9"
# For two steps' episodes, which are longer. Smaller packs make room for that.
PARTIAL_TURNS_CACHE = "memory={kv_cache_gib: 20, tokens_per_microbatch: 10240}"
VERL_ASYNC_STEPS = 9
# The steps in the mean of each asynchronous contender: 4 to 9 of 11, and 4 to 8 of 9.
STEADY = {"partial": slice(STALENESS + 1, -STALENESS), "verl_async": slice(3, -1)}
PAIRS = (
    ("megarl", "verl"),
    ("partial", "verl_async"),
    ("partial", "megarl"),
    ("portable", "megarl"),
)
Figures = dict[str, float]
PHASES = ("gen", "ref", "old_log_prob", "update_actor")


def has_turns(workload: Path) -> bool:
    return "environment" in yaml.safe_load((workload / "recipe.yaml").read_text())["rollout"]


def run(name: str, workload: Path, steps: int, overrides: list[str]) -> None:
    """Runs one contender, which leaves its metrics in bench/NAME.jsonl."""
    folder = workload / "bench"
    out = folder / f"{name}.jsonl"
    out.unlink(missing_ok=True)
    train = [sys.executable, "-m", "megarl", "train", workload / "recipe.yaml"]
    train += [f"run={{steps: {steps}, resume: false}}", f"run.dir={folder / name}"]
    cache = PARTIAL_TURNS_CACHE if has_turns(workload) else PARTIAL_CACHE
    command = {
        "megarl": [*train, *overrides],
        "portable": [*train, "rollout.engine=vllm_portable", *overrides],
        "partial": [*train, *PARTIAL, cache, *overrides],
        "vllm": [sys.executable, PEERS / "vllm_alone.py", workload, str(steps), out],
        "verl": [PEERS / "verl.sh", workload, str(steps), out],
        "verl_async": [PEERS / "verl.sh", workload, str(VERL_ASYNC_STEPS), out, "async"],
    }[name]
    with (folder / f"{name}.log").open("w") as log:
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            sys.exit(f"{name} failed: see {log.name}")
    if name in ("megarl", "portable", "partial"):
        shutil.copy(folder / name / "metrics.jsonl", out)


def summarize(path: Path) -> Figures:
    """A contender's figures for a typical step. Empty if it took too few steps."""
    records = [record.get("data", record) for _, record in read_jsonl(path)]  # verl nests its tags
    if path.stem.startswith("verl"):
        records = [without_observations(record) for record in records]
    mean_length = statistics.fmean(record["response_length/mean"] for record in records)
    if path.stem in STEADY:
        steps = [step_figures(mean_record(records[STEADY[path.stem]]))]
    else:
        steps = [step_figures(record) for record in records[1:]]
    if not steps:
        return {}
    medians = {column: statistics.median(step[column] for step in steps) for column in steps[0]}
    return medians | {"mean length": mean_length}


def without_observations(record: Figures) -> Figures:
    """A step of verl's, whose lengths count inserted tokens too, as megarl would count it."""
    observations = (record.get("num_turns/mean", 2) - 2) / 2
    sampled = record["response_length/mean"] - VERL_INSERTED_TOKENS * observations
    return record | {"response_length/mean": sampled}


def mean_record(records: list[Figures]) -> Figures:
    """The mean of each tag. A step without it counts as 0."""
    tags = {tag for record in records for tag in record}
    return {tag: statistics.fmean(record.get(tag) or 0 for record in records) for tag in tags}


def step_figures(record: Figures) -> Figures:
    """The seconds of each phase of a step, and its rates."""
    figures = {}
    for phase in (*PHASES, "step"):
        if f"timing_s/{phase}" in record:
            figures[phase] = record[f"timing_s/{phase}"]
    tokens = SAMPLES_PER_STEP * record["response_length/mean"]
    figures["generated tokens/s"] = tokens / figures["gen"]
    if "step" in figures:  # vLLM alone only generates
        figures["other"] = figures["step"] - sum(figures.get(phase, 0) for phase in PHASES)
        figures["other %"] = 100 * figures["other"] / figures["step"]
        figures["MFU %"] = 100 * record.get("perf/mfu/actor", float("nan"))
        figures["response tokens/s"] = tokens / figures["step"]
    if "episodes/engine_idle_s" in record:
        figures["waiting %"] = 100 * record["episodes/engine_idle_s"] / figures["step"]
    planned = [tag for tag in record if tag.endswith("_planned_gib")]
    if planned:
        figures["peak GiB"] = max(record[tag.replace("_planned", "")] for tag in planned)
        figures["planned peak GiB"] = max(record[tag] for tag in planned)
    return figures


def print_table(results: dict[str, Figures]) -> None:
    print(f"{'':20}", *(f"{name:>10}" for name in results))
    for row in dict.fromkeys(row for figures in results.values() for row in figures):
        cells = [
            f"{figures[row]:10,.2f}" if row in figures else " " * 10 for figures in results.values()
        ]
        print(f"{row:20}", *cells)
    comparisons = [(ours, peer, "response tokens/s") for ours, peer in PAIRS]
    comparisons.append(("megarl", "vllm", "generated tokens/s"))
    comparisons.append(("portable", "megarl", "generated tokens/s"))
    for ours, peer, rate in comparisons:
        if ours in results and peer in results:
            print(f"{ours} has {results[ours][rate] / results[peer][rate]:.2f}x {peer}'s {rate}")


def chart(results: dict[str, Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 1.3 + 0.45 * len(results)), dpi=110, layout="constrained")
    axes = figure.subplots()
    left = [0.0] * len(results)
    for phase in (*PHASES, "other"):
        widths = [figures.get(phase, 0) for figures in results.values()]
        axes.barh(list(results), widths, left=left, label=phase)
        left = [edge + width for edge, width in zip(left, widths, strict=True)]
    axes.set(xlabel="seconds a step")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=5, loc="outside upper center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = ["megarl", "portable", "partial", "vllm", "verl", "verl_async"]
    parser.add_argument("workload", type=Path)
    parser.add_argument("--run", nargs="*", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--set", nargs="*", default=[], help="more settings for megarl")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if not (args.workload / "recipe.yaml").is_file() or args.steps < 2:
        parser.error("name a folder that tail_workload.py wrote, and take two steps or more.")
    folder = args.workload / "bench"
    folder.mkdir(exist_ok=True)
    for name in args.run:
        if name == "vllm" and has_turns(args.workload):
            continue
        run(name, args.workload, args.steps, args.set)

    paths = [folder / f"{name}.jsonl" for name in names]
    summaries = {path.stem: summarize(path) for path in paths if path.exists()}
    results = {name: figures for name, figures in summaries.items() if figures}
    print_table(results)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
