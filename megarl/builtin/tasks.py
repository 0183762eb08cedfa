"""Generated prompts, named in `data.train` and `data.val` as `builtin:TASK/SPLIT`."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from megarl.data.row import Row
from megarl.errors import InputError

PREFIX = "builtin:"
_SPLITS = ("train", "val")


class _Problem(NamedTuple):
    prompt: str
    answer: str
    held_out: bool


def _parity() -> Iterator[_Problem]:
    """Numbers of three digits, to which the reply is `even` or `odd`."""
    held_out = set(random.Random(0).sample(range(1000), 100))
    for number in range(1000):
        yield _Problem(f"{number:03}", "odd" if number % 2 else "even", number in held_out)


def _score_parity(response: str, truth: str) -> dict[str, float]:
    """Half of the score is for the right word first, and half for stopping after it."""
    score = (response.startswith(truth) + (response == truth)) / 2
    return {"score": score, "acc": response == truth}


def _add() -> Iterator[_Problem]:
    """Sums of two numbers under 20, in ChatML. A held-out pair is held out in both orders."""
    pairs = list(itertools.combinations_with_replacement(range(20), 2))
    held_out = set(random.Random(0).sample(pairs, 34))
    for a, b in itertools.product(range(20), repeat=2):
        prompt = f"<|im_start|>user\nAdd {a} and {b}. Be brief.<|im_end|>\n<|im_start|>assistant\n"
        yield _Problem(prompt, str(a + b), (min(a, b), max(a, b)) in held_out)


def _score_add(response: str, truth: str) -> float:
    """1 if the reply ends with the sum, and otherwise 0."""
    last = re.search(r"(-?\d+(?:\.\d+)?)\W*$", response)
    return float(last is not None and last[1] == truth)


_TASKS = {"parity": _parity, "add": _add}
REWARDS: dict[str, Callable[[str, str], float | dict[str, float]]] = {
    "parity": _score_parity,
    "add": _score_add,
}


def task_rows(name: str) -> list[Row]:
    """The rows of `builtin:TASK/SPLIT`."""
    task, _, split = name.removeprefix(PREFIX).partition("/")
    if task not in _TASKS or split not in _SPLITS:
        names = [f"{PREFIX}{task}/{split}" for task in _TASKS for split in _SPLITS]
        raise InputError(f"{name} is no built-in task. Use one of {', '.join(names)}.")
    problems = [problem for problem in _TASKS[task]() if problem.held_out == (split == "val")]
    return [
        Row(problem.prompt, task, problem.answer, {}, f"{name}, row {number}")
        for number, problem in enumerate(problems, 1)
    ]
