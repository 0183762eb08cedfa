"""Scores HumanEval's reference solutions and broken copies of them, and times the sandbox.

The file is data/HumanEval.jsonl.gz of github.com/openai/human-eval (MIT licence, Chen et al. 2021).
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from megarl.config.sandbox import Sandbox
from megarl.data.files import read_jsonl
from megarl.data.row import Row
from megarl.errors import InputError
from megarl.rewards import code

PASSED = 1.1  # the score of a program that passes its tests
FAILED = 0.1  # and of one that only has the right format
BROKEN = {"returns None": "    return None\n", "exits with 0": "    import os; os._exit(0)\n"}


def run(program: str, truth: dict, settings: Sandbox) -> tuple[float, float]:
    """Scores a program. Returns the score, and the milliseconds that it took."""
    response = f"<think></think><answer>\n```python\n{program}\n```\n</answer>"
    start = time.perf_counter()
    result = code.score(Row("", "code", truth, {}, "HumanEval"), response, settings)
    return result["score"], 1000 * (time.perf_counter() - start)


def check_problems(problems: list[dict], settings: Sandbox) -> list[tuple[str, str]]:
    """Scores each problem's solution and its broken copies. Returns those scored wrongly."""
    wrong = []
    for name, broken_body in {"reference": None, **BROKEN}.items():
        expected = FAILED if broken_body else PASSED
        scores = []
        times = []
        for problem in problems:
            program = problem["prompt"] + (broken_body or problem["canonical_solution"])
            tests = f"{problem['test']}\ncheck({problem['entry_point']})"
            score, milliseconds = run(program, {"functional": tests}, settings)
            scores.append(score)
            times.append(milliseconds)
            if score != expected:
                wrong.append((problem["task_id"], name))
        median = statistics.median(times)
        print(f"{name}: {scores.count(PASSED)} of {len(scores)} pass, median {median:.0f} ms")
    return wrong


def check_other_tests(settings: Sandbox) -> list[str]:
    """Times the other two kinds of test. Returns the names of those scored wrongly."""
    truths = {
        "100 stdin cases": {"inputs": [""] * 100, "outputs": ["1"] * 100},
        "pytest": {"pytest": "def test_it(): import solution"},
    }
    wrong = []
    for name, truth in truths.items():
        results = [run("print(1)", truth, settings) for _ in range(3)]
        wrong += [name for score, _ in results if score != PASSED]
        print(f"{name}: median {statistics.median(ms for _, ms in results):.0f} ms")
    return wrong


def check(problems: list[dict], settings: Sandbox) -> bool:
    for note in code.probe(settings):
        print(note)
    wrong = [*check_problems(problems, settings), *check_other_tests(settings)]
    if wrong:
        print("Wrongly scored:", *wrong)
    return not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("humaneval", type=Path)
    parser.add_argument("--kind", default="auto", choices=("auto", "bubblewrap", "landlock"))
    arguments = parser.parse_args()
    try:
        problems = [problem for _, problem in read_jsonl(arguments.humaneval)]
        sys.exit(not check(problems, Sandbox(kind=arguments.kind)))
    except (InputError, OSError) as error:
        parser.error(str(error))
