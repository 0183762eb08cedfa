"""Whether a recipe learns as much from stale samples as from fresh ones. Needs no GPU.

    python tools/check_staleness.py DIR [--run tiny quickstart] [--seeds 3] [--staleness 0 1 4]
        [--stalest] [--steps N]

--stalest starts all the groups that the bound allows, whatever rollout.samples_in_flight says.
Finished runs in DIR are not repeated. Exit status 1 if a mean held-out reward is more than 0.05
under the first column's.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from megarl.data.files import read_jsonl

MARGIN = 0.05


def train(
    run: Path, recipe: str, staleness: int, seed: int, overrides: list[str]
) -> tuple[float, float]:
    """Trains a run, unless it is done. Returns its last held-out reward and mean staleness."""
    if not (run / "done").exists():
        settings = [
            f"rollout.max_staleness={staleness}",
            f"run={{seed: {seed}, save_every: 0, eval_every: null, keep_samples: true}}",
            "eval.before_training=false",
            *overrides,
        ]
        command = [sys.executable, "-m", "megarl", "train", recipe, f"run.dir={run}", *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (run / "done").touch()
    steps = [record for _, record in read_jsonl(run / "metrics.jsonl")]
    lags = [
        step["step"] - 1 - sample["versions"][0]
        for step in steps
        for _, sample in read_jsonl(run / f"samples/step_{step['step']}.jsonl")
    ]
    reward = next(value for tag, value in steps[-1].items() if tag.endswith("/reward/mean@1"))
    return reward, statistics.fmean(lags)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", nargs="+", default=["tiny", "quickstart"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--stalest", action="store_true")
    parser.add_argument("--steps", type=int, help="in place of the recipe's")
    args = parser.parse_args()
    overrides = []
    if args.stalest:
        overrides.append("rollout.samples_in_flight=100000")
    if args.steps:
        overrides.append(f"run.steps={args.steps}")
    failed = False
    root = args.folder / f"{'stalest' if args.stalest else 'default'}-{args.steps or 'recipe'}"
    for recipe in args.run:
        means = []
        for bound in args.staleness:
            rewards = []
            lags = []
            for seed in range(args.seeds):
                run = root / f"{Path(recipe).stem}-{bound}-{seed}"
                reward, lag = train(run, recipe, bound, seed, overrides)
                rewards.append(reward)
                lags.append(lag)
            means.append(statistics.fmean(rewards))
            each = " ".join(f"{reward:.2f}" for reward in rewards)
            facts = f"reward {means[-1]:.2f} ({each}), mean staleness {statistics.fmean(lags):.1f}"
            print(f"{recipe}, bound {bound}: {facts}", flush=True)
        failed |= min(means) < means[0] - MARGIN
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
