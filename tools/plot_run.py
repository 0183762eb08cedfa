"""Draws a run's training and held-out reward: python tools/plot_run.py RUN_DIR OUT.png"""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from megarl.data.files import read_jsonl
from megarl.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--title", default="")
    args = parser.parse_args()
    try:
        steps = [step for _, step in read_jsonl(args.run / "metrics.jsonl")]
    except InputError as error:
        parser.error(str(error))

    curves = {"critic/score/mean": ("training prompts, sampled", ".-")}
    for tag in dict.fromkeys(tag for step in steps for tag in step):
        match = re.fullmatch(r"val-\w+/(.*)/reward/mean@\d+", tag)
        if match:
            curves[tag] = (f"held-out prompts ({match[1]})", "o-")
    figure = Figure((6.4, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for tag, (label, style) in curves.items():
        rewards = {step["step"]: step[tag] for step in steps if tag in step}
        axes.plot(list(rewards), list(rewards.values()), style, label=label)
    axes.set(xlabel="step", ylabel="mean reward", title=args.title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
