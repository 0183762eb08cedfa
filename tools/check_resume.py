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
    "rollout={prompts_per_step: 6, samples_per_prompt: 4}",
    f"rollout.max_response_tokens=[{{tokens: 3}}, {STAGE}]",
    "algorithm.prompts_per_update=3",
    "optimizer.warmup_steps=3",
    "run={save_every: 1, keep_checkpoints: 1, eval_every: 3, keep_samples: true}",
]
RUNS = {
    "grpo": [*COMMON, "algorithm.kl.coef=0.05"],
    "ppo": [*COMMON, "algorithm={name: ppo, kl: {coef: 0.05, placement: reward, target: 0.01}}"],
}
VARYING_TAGS = ("timing_s/", "perf/", "checkpoint/", "memory/")


def outcome(run: Path) -> dict[str, object]:
    """All that must not depend on interruptions: samples, weights, metrics and the best step."""
    steps = []
    for line in (run / "metrics.jsonl").read_text().splitlines():
        metrics = json.loads(line).items()
        steps.append({tag: value for tag, value in metrics if not tag.startswith(VARYING_TAGS)})
    checkpoint = run / f"checkpoints/step_{steps[-1]['step']}"
    files = [*run.glob("samples/*"), *checkpoint.glob("*.distcp")]
    state = json.loads((checkpoint / "state.json").read_text())
    contents = {file.name: file.read_bytes() for file in files}
    return contents | {"metrics": steps, "best": state["best"]}


def kill_once(command: list[str], run: Path, rng: random.Random, in_save: bool) -> bool:
    """Starts a run and kills it soon after its first step. Returns whether it was saving."""
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        next(line for line in process.stdout if line.startswith("step "))
        time.sleep(rng.uniform(0, 0.6))
        while in_save and not any(run.glob("checkpoints/.*.partial/*")):
            if process.poll() is not None:
                sys.exit("The run ended before all its kills.")
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        os.killpg(process.pid, signal.SIGKILL)
    return any(run.glob("checkpoints/.*.partial"))


def survives_kills(name: str, args: argparse.Namespace) -> bool:
    """Trains one of RUNS with and without kills, and prints whether both end the same."""
    unbroken = args.folder / name
    killed = args.folder / f"{name}-killed"
    train = [sys.executable, "-m", "megarl", "train", "tiny", f"--nproc={args.nproc}"]
    train += [*RUNS[name], f"run.steps={6 * args.kills}"]
    rng = random.Random(args.seed)
    kills_in_saves = 0
    for kill in range(args.kills):
        if kill_once([*train, f"run.dir={killed}"], killed, rng, in_save=kill % 2 == 1):
            kills_in_saves += 1
    for run in (killed, unbroken):
        subprocess.run([*train, f"run.dir={run}"], check=True, stdout=subprocess.DEVNULL)
    expected = outcome(unbroken)
    actual = outcome(killed)
    differing = sorted(key for key in expected | actual if expected.get(key) != actual.get(key))
    verdict = f"DIFFERENT in {', '.join(differing)}" if differing else "the same, bit for bit"
    print(f"{name}: {args.kills} kills, {kills_in_saves} within a save: {verdict}", flush=True)
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", nargs="+", choices=RUNS, default=RUNS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    passed = [survives_kills(name, args) for name in args.run]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
