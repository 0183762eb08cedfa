"""Whether SmolLM2-360M learns by RL to use a tool for a task that it can't do without. One GPU.

    python tools/check_tool_use.py DIR [--set KEY=VALUE ...] [--set-sft KEY=VALUE ...]

It trains `calculator_sft`, and from there `calculator`, with its tool and without. An interrupted
run resumes. Exit status 1 unless held-out accuracy rises by 30 points with the tool, and the
control ends 30 points below it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from megarl.data.files import read_jsonl

MARGIN = 0.3
ACCURACY = "val-core/multiply/reward/mean@1"


def train(recipe: str, run: Path, *settings: str) -> None:
    command = [sys.executable, "-m", "megarl", "train", recipe, f"run.dir={run}", *settings]
    if subprocess.run(command).returncode:
        sys.exit(f"the run in {run} failed")


def accuracies(run: Path) -> dict[int, float]:
    """On the held-out rows, by step."""
    records = [record for _, record in read_jsonl(run / "metrics.jsonl")]
    return {record["step"]: record[ACCURACY] for record in records if ACCURACY in record}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", nargs="*", default=[], help="more settings for both RL runs")
    parser.add_argument("--set-sft", nargs="*", default=[], help="and for the warm start")
    args = parser.parse_args()
    folder = args.folder.resolve()
    train("calculator_sft", folder / "sft", *args.set_sft)
    settings = [f"model.path={folder / 'sft'}", *args.set]
    train("calculator", folder / "tool", *settings)
    train("calculator", folder / "control", *settings, "rollout.tools=[]")

    tool = accuracies(folder / "tool")
    control = accuracies(folder / "control")
    print("step  with the tool  without")
    for step in tool:
        print(f"{step:4} {tool[step]:14.1%} {control[step]:8.1%}")
    last = max(tool)
    rise = tool[last] - tool[0]
    lead = tool[last] - control[last]
    print(f"Accuracy rose by {100 * rise:.0f} points, and ends {100 * lead:.0f} above the control.")
    sys.exit(min(rise, lead) < MARGIN)


if __name__ == "__main__":
    main()
