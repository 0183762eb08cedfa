"""Plants a slow part in real `tiny` runs, and follows the advice that `megarl report` gives.

    python tools/check_report.py DIR [--case reward engine trainer ...] [--steps 6]

The report must name the planted cause. The time that it expects the change to save, and the
speed-up, must each be within 20% of what a second run then measures. A plant sleeps in proportion
to its work, so that it scales on a few shared cores as GPUs would, and for about 20 s a step, so
that their noise is small beside it. It needs no GPU, but the split cases need Ray.
Exit status 1 if a case fails.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PLANTS = """
import time

def score(data_source, solution_str, ground_truth, extra_info):
    time.sleep(0.15)
    return float(solution_str.startswith(ground_truth))

def loss(logprobs, old_logprobs, advantages):
    time.sleep(0.04 * len(logprobs))
    return -advantages * (logprobs - old_logprobs).exp()
"""
# Python imports this in every process, so it reaches ranks and replicas alike.
SLOW_ENGINE = """
import importlib.machinery, sys, time

class Finder:
    def find_spec(self, name, path, target=None):
        if name != "megarl.engines.embedded":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_slow(module):
            load(module)
            forward = module.EmbeddedEngine._forward

            def slow(self, ids):
                time.sleep(0.04 * len(self._batch))
                return forward(self, ids)

            module.EmbeddedEngine._forward = slow

        spec.loader.exec_module = load_and_slow
        return spec

sys.meta_path.insert(0, Finder())
"""
REWARD = "reward.function=plants.py:score"
TRAINER = "algorithm.loss=plants.py:loss"
TOLERANCE = 0.2
AHEAD = ["rollout.gpus=1", "rollout.max_staleness=1"]


class Case(NamedTuple):
    cause: str  # the bottleneck that the report must name
    slow_engine: bool
    settings: list[str]


CASES = {
    "reward": Case("reward", False, [REWARD]),
    "engine": Case("engines", True, []),
    "trainer": Case("trainer", False, [TRAINER]),
    "split-reward": Case("reward", False, [*AHEAD, REWARD]),
    "split-engine": Case("engines", True, AHEAD),
    "split-trainer": Case("trainer", False, [*AHEAD, TRAINER]),
    "split-bound": Case("staleness bound", True, ["rollout.gpus=1", TRAINER]),
}
# A model that doesn't learn keeps its lengths, so both runs do the same work.
COMMON = ["optimizer.lr=0", "data.val=[]", "run.save_every=0", "reward.workers=1"]


def measure(folder: Path, name: str, slow_engine: bool, settings: list[str]) -> dict:
    """Trains a run, and returns its report."""
    paths = [os.getenv("PYTHONPATH", "")]
    if slow_engine:
        paths.insert(0, str(folder / "slow_engine"))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"}
    options = {"cwd": folder, "env": env, "check": True, "stdout": subprocess.PIPE}
    megarl = [sys.executable, "-m", "megarl"]
    subprocess.run([*megarl, "train", "tiny", *COMMON, *settings, f"run.dir={name}"], **options)
    done = subprocess.run([*megarl, "report", name, "--json"], **options)
    return json.loads(done.stdout)["runs"][0]


def check(folder: Path, name: str, steps: int) -> bool:
    """Whether the report names a case's cause, and predicts the gain from its advice."""
    cause, slow_engine, settings = CASES[name]
    settings = [*settings, f"run.steps={steps}"]
    before = measure(folder, name, slow_engine, settings)
    advice = before["advice"]
    if before["bottleneck"] != cause or not advice:
        print(f"{name}: FAILED: the report names {before['bottleneck']}, and {before['advice']}")
        return False
    after = measure(folder, f"{name}-advised", slow_engine, settings + advice["setting"].split())
    old = before["step_s"]
    predicted = advice["step_s"]
    measured = after["step_s"]
    saving_error = (old - predicted) / (old - measured) - 1
    speedup_error = measured / predicted - 1
    holds = max(abs(saving_error), abs(speedup_error)) <= TOLERANCE
    line = (
        f"{name}: {cause}, {advice['setting']}: from {old:.2f} s to {predicted:.2f} predicted, "
        f"{measured:.2f} measured; saving off by {saving_error:+.0%}, "
        f"speed-up by {speedup_error:+.0%}"
    )
    print(line if holds else f"{line}: FAILED", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    folder = args.folder.resolve()
    (folder / "slow_engine").mkdir(parents=True)
    (folder / "plants.py").write_text(PLANTS)
    (folder / "slow_engine/sitecustomize.py").write_text(SLOW_ENGINE)
    passed = [check(folder, name, args.steps) for name in args.case]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
