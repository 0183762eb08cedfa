"""Kills a run at random moments, restarts it each time, and compares it with an unbroken one.

    python tools/check_resume.py DIR [--kills 20] [--nproc 1] [--seed 0] [--run grpo ppo]

Every second kill falls within a save. Weights, moments, samples and every metric but those of time
and memory must agree bit for bit. It needs no GPU. Exit status 1 if they don't.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

STAGE = "{tokens: 4, from_step: 5, reset_reference: true, reset_optimizer: true}"
COMMON = [
    f"rollout={{prompts_per_step: 6, samples_per_prompt: 4, max_response_tokens: [{{tokens: 3}}, {STAGE}]}}",  # noqa: E501
    "algorithm.prompts_per_update=3",
    "optimizer.warmup_steps=3",
    "run={save_every: 1, keep_checkpoints: 1, eval_every: 3, keep_samples: true}",
]
RUNS = {
    "grpo": [*COMMON, "algorithm.kl.coef=0.05"],
    "ppo": [*COMMON, "algorithm={name: ppo, kl: {coef: 0.05, placement: reward, target: 0.01}}"],
}
CLOCKED = ("timing_s/", "perf/", "checkpoint/", "memory/")


def outcome(run: Path) -> dict[str, object]:
    """All that must not depend on interruptions."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    steps = [{tag: x for tag, x in line.items() if not tag.startswith(CLOCKED)} for line in lines]
    last = run / f"checkpoints/step_{steps[-1]['step']}"
    found = {file.name: file.read_bytes() for file in run.glob("samples/*")}
    found |= {file.name: file.read_bytes() for file in last.glob("*.distcp")}
    return found | {"metrics": steps, "best": json.loads((last / "state.json").read_text())["best"]}


def kill_once(command: list[str], run: Path, chance: random.Random, in_save: bool) -> bool:
    """Whether a save was under way. Waits until the run has loaded, or all kills would be alike."""
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        next(line for line in process.stdout if line.startswith("step "))
        time.sleep(chance.uniform(0, 0.6))
        while in_save and not any(run.glob("checkpoints/.*.partial/*")):
            if process.poll() is not None:
                sys.exit("The run ended before all its kills.")
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.02))
        os.killpg(process.pid, signal.SIGKILL)
    return any(run.glob("checkpoints/.*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new one")
    for name, default in (("kills", 20), ("nproc", 1), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--run", nargs="+", choices=RUNS, default=RUNS)
    args, failed = parser.parse_args(), False
    args.folder.mkdir(parents=True)
    for name in args.run:
        whole, broken = args.folder / name, args.folder / f"{name}-killed"
        train = [sys.executable, "-m", "megarl", "train", "tiny", f"--nproc={args.nproc}"]
        train += [*RUNS[name], f"run.steps={6 * args.kills}"]
        chance, again = random.Random(args.seed), [*train, f"run.dir={broken}"]
        in_saves = sum(kill_once(again, broken, chance, i % 2 == 1) for i in range(args.kills))
        for run in (broken, whole):
            subprocess.run([*train, f"run.dir={run}"], check=True, stdout=subprocess.DEVNULL)
        a, b = outcome(whole), outcome(broken)
        differing = sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))
        verdict = f"DIFFERENT in {', '.join(differing)}" if differing else "the same, bit for bit"
        print(f"{name}: {args.kills} kills, {in_saves} within a save: {verdict}", flush=True)
        failed |= bool(differing)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
