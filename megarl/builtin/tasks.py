"""Generated prompts, named in `data.train` and `data.val` as `builtin:TASK/SPLIT`."""

import itertools
import random
import re
from collections.abc import Callable, Iterator

from megarl.data.row import Row
from megarl.errors import InputError

PREFIX = "builtin:"
Problems = Iterator[tuple[str, str, bool]]  # prompt, answer, whether it is held out


def _parity() -> Problems:
    """A number of three digits; the reply is `even` or `odd`."""
    held_out = set(random.Random(0).sample(range(1000), 100))
    return ((f"{n:03}", "odd" if n % 2 else "even", n in held_out) for n in range(1000))


def _score_parity(response: str, truth: str) -> dict[str, float]:
    """Half of the score is for the right word first, and half for stopping after it."""
    score = (response.startswith(truth) + (response == truth)) / 2
    return {"score": score, "acc": response == truth}


def _add() -> Problems:
    """In ChatML with no system turn. A held-out pair is held out in both orders."""
    pairs = list(itertools.combinations_with_replacement(range(20), 2))
    held_out = set(random.Random(0).sample(pairs, 34))
    for a, b in itertools.product(range(20), repeat=2):
        prompt = f"<|im_start|>user\nAdd {a} and {b}. Be brief.<|im_end|>\n<|im_start|>assistant\n"
        yield prompt, str(a + b), (min(a, b), max(a, b)) in held_out


def _score_add(response: str, truth: str) -> float:
    """The reply must end with the sum."""
    last = re.search(r"(-?\d+(?:\.\d+)?)\W*$", response)
    return float(last is not None and last[1] == truth)


_TASKS = {"parity": _parity, "add": _add}
REWARDS: dict[str, Callable[[str, str], float | dict[str, float]]] = {
    "parity": _score_parity,
    "add": _score_add,
}


def task_rows(name: str) -> list[Row]:
    task, _, split = name.removeprefix(PREFIX).partition("/")
    if task not in _TASKS or split not in ("train", "val"):
        names = [f"{PREFIX}{task}/{split}" for task in _TASKS for split in ("train", "val")]
        raise InputError(f"{name} is no built-in task. Use one of {', '.join(names)}.")
    problems = [p for p in _TASKS[task]() if p[2] == (split == "val")]
    return [Row(p, task, a, {}, f"{name}, row {i}") for i, (p, a, _) in enumerate(problems, 1)]
