"""What a save costs at the 1.5B shape, and whether a killed run resumes. Needs an 80 GB card.

    python tools/bench_save.py DIR [SECTION.KEY=VALUE ...]

Every step of tools/tail_workload.py is saved. The run is killed while it saves step 3, and started
again. Exit status 1 if a save stalls training for over a fifth of the time that it takes to write.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import tail_workload


def read_steps(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def total(steps: list[dict[str, float]], tag: str) -> float:
    return sum(step.get(tag, 0) for step in steps)


def kill_while_saving(command: list[str], run: Path) -> None:
    """Starts a run, and kills it once it has begun to write step 3."""
    with subprocess.Popen(command) as process:
        while not any(run.glob("checkpoints/.step_3.partial/*")):
            if process.poll() is not None:
                sys.exit(f"The run ended early, with status {process.returncode}.")
            time.sleep(0.1)
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    recipe = args.folder / "recipe.yaml"
    run = args.folder / "saves"
    if not recipe.exists():
        tail_workload.write(args.folder)
    train = [sys.executable, "-m", "megarl", "train", str(recipe), f"run.dir={run}"]
    train += ["run={save_every: 1, keep_checkpoints: 1}", *args.overrides]
    kill_while_saving([*train, "run.resume=false"], run)
    before = read_steps(run)
    stall = total(before, "timing_s/save_checkpoint")
    write = total(before, "checkpoint/write_s")
    size = total(before, "checkpoint/size_gib")
    print(f"{size:.1f} GiB took {write:.1f} s to write, and stalled training for {stall:.2f} s")
    for tag in ("timing_s/gen", "timing_s/step"):
        print(f"{tag}:", *(f"{step[tag]:.1f}" for step in before), flush=True)

    subprocess.run([*train, "run={steps: 3, save_every: 0}"], check=True)
    after = read_steps(run)
    for tag in ("training/rollout_logprob_gap", "actor/kl_loss", "actor/grad_norm"):
        print(f"step 3, {tag}: {before[2][tag]:.5f} before the kill, {after[2][tag]:.5f} after")
    resumed = after[:2] == before[:2] and len(after) == 3
    sys.exit(int(stall > write / 5 or not resumed))


if __name__ == "__main__":
    main()
