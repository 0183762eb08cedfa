"""Generated prompts, named in `data.train` and `data.val` as `builtin:TASK/SPLIT`."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from megarl.builtin import calculator, shapes
from megarl.data.image import Image, image_message
from megarl.data.row import Messages, Row
from megarl.errors import InputError

PREFIX = "builtin:"
_SPLITS = ("train", "val")
_SHAPES_QUESTION = "How many shapes are there? Answer with a number."
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class _Problem(NamedTuple):
    prompt: str
    answer: str
    held_out: bool
    picture: Callable[[], Image] | None = None  # drawn only if its row is wanted
    replies: Messages | None = None  # the rest of a chat, for supervised training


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


def _score_last_number(response: str, truth: str) -> float:
    """1 if the reply ends with the right number, and otherwise 0."""
    last = re.search(r"(-?\d+(?:\.\d+)?)\W*$", response)
    return float(last is not None and last[1] == truth)


def _multiply() -> Iterator[_Problem]:
    """Products of two numbers of four digits. No first factor is used twice."""
    rng = random.Random(0)
    for number, a in enumerate(rng.sample(range(1000, 10_000), 4200)):
        b = rng.randrange(1000, 10_000)
        yield _Problem(calculator.question(a, b), str(a * b), number < 200)


def _multiply_chats() -> Iterator[_Problem]:
    """Whole chats on products of numbers under 100. One in four calls the tool."""
    pairs = list(itertools.product(range(2, 100), repeat=2))
    for number, (a, b) in enumerate(random.Random(0).sample(pairs, 2100)):
        replies = calculator.replies(a, b, with_tool=number % 4 == 0)
        yield _Problem(calculator.question(a, b), str(a * b), number < 100, replies=replies)


def _shapes(shuffled: bool = False) -> Iterator[_Problem]:
    """One question about many pictures. `shuffled` gives each row a random other row's picture."""
    for held_out, size in ((False, 1920), (True, 300)):
        counts = list(itertools.islice(itertools.cycle(shapes.COUNTS), size))
        shown = random.Random(0).sample(range(size), size) if shuffled else range(size)
        for count, other in zip(counts, shown, strict=True):
            picture = partial(shapes.picture, counts[other], f"{held_out} {other}")
            yield _Problem(_SHAPES_QUESTION, str(count), held_out, picture)


def _score_count(response: str, truth: str) -> float:
    """1 if the reply's first number, in digits or as a word, is the count."""
    numbers = (
        word for word in re.findall(r"\w+", response.lower()) if word.isdigit() or word in _WORDS
    )
    return float(next(numbers, None) in (truth, _WORDS[int(truth)]))


_TASKS: dict[str, Callable[[], Iterator[_Problem]]] = {
    "parity": _parity,
    "add": _add,
    "multiply": _multiply,
    "multiply_chats": _multiply_chats,
    "shapes": _shapes,
    "shapes_shuffled": partial(_shapes, shuffled=True),
}
REWARDS: dict[str, Callable[[str, str], float | dict[str, float]]] = {
    "parity": _score_parity,
    "add": _score_last_number,
    "multiply": _score_last_number,
    "shapes": _score_count,
    "shapes_shuffled": _score_count,
}


def task_rows(name: str) -> list[Row]:
    """The rows of `builtin:TASK/SPLIT`."""
    task, _, split = name.removeprefix(PREFIX).partition("/")
    if task not in _TASKS or split not in _SPLITS:
        names = [f"{PREFIX}{task}/{split}" for task in _TASKS for split in _SPLITS]
        raise InputError(f"{name} is no built-in task. Use one of {', '.join(names)}.")
    problems = [problem for problem in _TASKS[task]() if problem.held_out == (split == "val")]
    return [
        _row(problem, task, f"{name}, row {number}") for number, problem in enumerate(problems, 1)
    ]


def _row(problem: _Problem, task: str, where: str) -> Row:
    if problem.replies is None:
        return Row(_prompt(problem), task, problem.answer, {}, where)
    *chat, response = [{"role": "user", "content": problem.prompt}, *problem.replies]
    return Row(chat, task, problem.answer, {}, where, response=response)


def _prompt(problem: _Problem) -> str | Messages:
    if problem.picture is None:
        return problem.prompt
    return [image_message("user", problem.prompt, [problem.picture()])]
