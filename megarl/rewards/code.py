"""The code reward: finds the program in a response, and runs the row's tests in a sandbox."""

import contextlib
import functools
import importlib.util
import secrets
from collections.abc import Generator
from typing import NamedTuple

from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError, RunError
from megarl.rewards.code_checks import check_source
from megarl.rewards.code_prelude import make_prelude
from megarl.rewards.code_program import choose_program
from megarl.rewards.code_tests import Tests, read_tests, same_value, same_words
from megarl.rewards.fences import find_blocks
from megarl.rewards.sandbox.box import Isolation, choose, open_box, sweep, try_out
from megarl.rewards.thinking import after_thinking

_PARTIAL_CREDIT = ("codecontests", "apps", "codeforces", "taco")
SOURCES = ("code", "areal/code", *_PARTIAL_CREDIT)

_FORM_IMPORTS = {"pytest": "import pytest", "call": "import json"}
_LANDLOCK_ABI_NEEDED = {"truncating files": 3, "TCP": 4, "signals": 6}


class _Outcome(NamedTuple):
    """The outcome of one run of a program."""

    is_right: bool
    limit: str  # that it broke, or ""


def check(row: Row) -> None:
    """Refuses a row whose tests can't be read, or can't tell a right program from a wrong one."""
    try:
        tests = read_tests(row.ground_truth)
    except ValueError as error:
        raise InputError(
            f'{row.where}: the ground truth {error}. Give a JSON object with "functional", '
            '"pytest", or "inputs" and "outputs", or a list of {"input", "output"}.'
        ) from None
    if tests.cases:
        return
    try:
        check_source(tests)
    except ValueError as error:
        raise InputError(f"{row.where}: the tests {error}") from None
    if tests.form == "pytest" and not importlib.util.find_spec("pytest"):
        raise InputError(f"{row.where}: these tests need pytest. Run: pip install pytest")


def probe(settings: Sandbox) -> list[str]:
    """Runs a program. Returns notes on whatever is weaker than a full sandbox."""
    sweep()
    isolation, failures = choose(settings.kind)
    try:
        failure = try_out(isolation, settings)
    except RunError as error:
        raise InputError(
            f"{error}\nTry another reward.sandbox.kind, or raise reward.sandbox's limits."
        ) from None
    if failure:
        raise InputError(f"A trivial program fails ({failure}). Raise reward.sandbox's limits.")
    return _weaknesses(isolation, failures)


def _weaknesses(isolation: Isolation, failures: tuple[str, ...]) -> list[str]:
    """Notes on what an isolation lacks. `failures` says why stronger ones don't work."""
    if isolation.kind == "unsafe":
        return [
            "reward.sandbox.kind=unsafe: the model's programs can read and change your files, "
            "use the network and kill this run. Only the resource limits apply."
        ]
    notes = []
    if isolation.kind == "landlock":
        passed_over = "".join(f", not {failure}" for failure in failures)
        notes.append(
            f"Programs run under Landlock (ABI {isolation.abi}) and seccomp"
            f"{passed_over}. This is weaker than "
            "bubblewrap: they can learn that a path exists, and its size and owner, and their "
            "scratch space is on your disk, limited by polling alone."
        )
        lacking = [what for what, abi in _LANDLOCK_ABI_NEEDED.items() if isolation.abi < abi]
        if lacking:
            notes.append(f"At this Landlock ABI, seccomp alone guards: {', '.join(lacking)}.")
        if isolation.abi == 1:
            notes.append("At Landlock ABI 1, a program can't move its files between folders.")
    if not isolation.ask:
        notes.append(
            "seccomp can't notify here (Linux before 5.5, or the container's own listener): the "
            "process limit is polled, so a program can pass it briefly, and can't signal a child."
        )
    return notes


def score(row: Row, response: str, settings: Sandbox) -> dict[str, float]:
    """Runs a response's program on the row's tests, as far as more runs are of use."""
    source = row.data_source
    tests = read_tests(row.ground_truth)
    program = find_program(source, response, tests)
    has_program = bool(program.strip())
    passed = 0
    limits = set()
    if has_program:
        with contextlib.closing(_run(program, tests, source, settings)) as runs:
            for outcome in runs:
                passed += outcome.is_right
                limits.add(outcome.limit)
                can_still_earn = outcome.is_right or source in _PARTIAL_CREDIT
                if outcome.limit == "time" or not can_still_earn:
                    break
    share = passed / max(len(tests.cases), 1)
    return {
        "score": _value(source, share, has_program),
        "acc": float(share == 1),
        "format": float(has_program),
        "timed_out": float("time" in limits),
        "over_limit": float(bool(limits - {"", "time"})),
    }


def _value(source: str, share: float, has_program: bool) -> float:
    """The reward for passing this share of the tests. The source `code` follows Code-R1."""
    if source in _PARTIAL_CREDIT:
        return share
    if source != "code":
        return float(share == 1)
    if not has_program:
        return -1.1
    return 1.1 if share == 1 else 0.1


def find_program(source: str, response: str, tests: Tests) -> str:
    """The program to run, or nothing if the response has none in the source's format."""
    answer = _tagged_answer(response) if source == "code" else after_thinking(response)
    blocks = find_blocks(answer)
    if not blocks and source in _PARTIAL_CREDIT:
        return answer
    return choose_program(blocks, tests, join=source == "code")


def _tagged_answer(response: str) -> str:
    """The last answer of `<think>…</think>…<answer>…</answer>`. Nothing, in any other format."""
    text = response.strip()
    rest = after_thinking(text)
    if not (text.startswith("<think>") and "<answer>" in rest and rest.endswith("</answer>")):
        return ""
    return rest.rpartition("<answer>")[2].partition("</answer>")[0]


def _run(
    program: str, tests: Tests, source: str, settings: Sandbox
) -> Generator[_Outcome, None, None]:
    """Runs the program once with its test code, or once for each case."""
    prelude = make_prelude(program, "" if tests.cases else tests.text)
    preload = f"{_FORM_IMPORTS.get(tests.form, '')}\n{prelude.preload}"
    isolation, _ = choose(settings.kind)
    with open_box(isolation, settings, preload) as box:
        run = functools.partial(box.run, program, tests.form, prelude=prelude.source)
        if not tests.cases:
            secret = secrets.token_bytes(16)
            result = run(tests=tests.text, secret=secret)
            yield _Outcome(result.ok and result.report == secret, result.limit)
        for given, expected in tests.cases:
            if tests.form == "call":
                result = run(function=tests.text, arguments=given)
                right = same_value(result.report, expected, tests.may_be_wrapped)
            else:
                result = run(stdin=given.encode(errors="replace"))
                output = result.stdout.decode(errors="replace")
                right = _same_output(output, expected, source)
            yield _Outcome(result.ok and right, result.limit)


def _same_output(output: str, expected: str, source: str) -> bool:
    """Whether a program printed the expected text. All sources but `code` compare word by word."""
    if output.strip() == expected.strip():
        return True
    return source != "code" and same_words(output, expected)
