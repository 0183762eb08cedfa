"""Short runs of the tiny model in the working directory, with rewards that follow a script."""

import json
from pathlib import Path

from tests.support.processes import megarl

SAMPLES = 8  # in a step
RECIPE = """
extends: tiny
data: {train: [train.jsonl], val: []}
rollout: {prompts_per_step: 2, samples_per_prompt: 4}
reward: {function: reward.py, workers: 1}
eval: {before_training: false}
run: {dir: run, steps: 4}
"""
# `step` counts from 1 in each command. `score` differs within a group.
REWARD = """
import itertools, math
calls = itertools.count()
def compute_score(data_source, solution_str, ground_truth, extra_info):
    validating = data_source == "held_out"
    global step
    if not validating:
        call = next(calls)
        step = call // {samples} + 1
        score = call % 3
    {body}
"""


def write_inputs(body="return score"):
    Path("recipe.yaml").write_text(RECIPE)
    write_rows("train.jsonl", range(10, 22), "digits")
    write_rows("val.jsonl", [77], "held_out")
    write_reward(body)


def write_rows(name, numbers, source):
    rows = ({"prompt": str(n), "answer": "odd", "data_source": source} for n in numbers)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_reward(body, name="reward.py"):
    Path(name).write_text(REWARD.format(samples=SAMPLES, body=body))


def train(*settings, **options):
    return megarl("train", "recipe.yaml", *settings, **options)


def saved():
    return sorted(path.name for path in Path("run/checkpoints").glob("step_*"))
