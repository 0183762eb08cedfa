"""The code reward: finds the program in a response, and runs the row's tests in a sandbox."""

import contextlib
import importlib.util
import re
import secrets
import warnings
from collections.abc import Generator

from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError, RunError
from megarl.rewards.code_tests import Tests, read_tests, same_value, same_words
from megarl.rewards.sandbox.box import choose, open_box, sweep, try_out

_PARTIAL_CREDIT = ("codecontests", "apps", "codeforces", "taco")
SOURCES = ("code", "areal/code", *_PARTIAL_CREDIT)

# Starter code in the contest sets uses such names, `List` above all, without importing them.
_PRELUDE = "import bisect, collections, functools, heapq, itertools, json, math, re, string, sys\n"
_PRELUDE += "".join(
    f"from {module} import *\n"
    for module in ("typing", "bisect", "collections", "functools", "heapq", "itertools", "math")
)
_PRELUDE += "del pow"  # math's takes no modulus


def check(row: Row) -> None:
    try:
        tests = read_tests(row.ground_truth)
        if tests.form in ("functional", "pytest"):
            with warnings.catch_warnings(action="ignore"):
                compile(tests.text, "tests", "exec")
    except SyntaxError as error:
        raise InputError(
            f"{row.where}: the tests are not Python ({error}). Mend or remove the row."
        ) from None
    except ValueError as error:
        raise InputError(
            f'{row.where}: the ground truth {error}. Give a JSON object with "functional", '
            '"pytest", or "inputs" and "outputs": see docs/sandbox.md.'
        ) from None
    if tests.form == "pytest" and not importlib.util.find_spec("pytest"):
        raise InputError(f"{row.where}: these tests need pytest. Run: pip install pytest")


def probe(settings: Sandbox) -> list[str]:
    """Runs a program. Returns notes on whatever is weaker than a full sandbox."""
    sweep()
    isolation, failures = choose(settings.kind)
    try:
        failure = try_out(isolation, settings)
    except RunError as error:
        raise InputError(f"{error}\nSee docs/sandbox.md.") from None
    if failure:
        raise InputError(f"A trivial program fails ({failure}). Raise reward.sandbox's limits.")
    if isolation.kind == "unsafe":
        return [
            "reward.sandbox.kind=unsafe: the model's programs can read and change your files, "
            "use the network and kill this run. Only the resource limits apply."
        ]
    notes = []
    if isolation.kind == "landlock":
        notes.append(
            f"Programs run under Landlock (ABI {isolation.abi}) and seccomp"
            f"{''.join(f', not {failure}' for failure in failures)}. This is weaker than "
            "bubblewrap: they can learn that a path exists, and its size and owner, and their "
            "scratch space is on your disk, limited by polling alone."
        )
        guards = (("truncating files", 3), ("TCP", 4), ("signals", 6))
        if lacking := [what for what, abi in guards if isolation.abi < abi]:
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
    source, tests = row.data_source, read_tests(row.ground_truth)
    program = find_program(source, response)
    passed, limits = 0, set()
    if program.strip():
        with contextlib.closing(_run(program, tests, source, settings)) as runs:
            for right, limit in runs:
                passed += right
                limits.add(limit)
                if limit == "time" or not (right or source in _PARTIAL_CREDIT):
                    break
    share = passed / max(len(tests.cases), 1)
    if source == "code":
        value = 1.1 if share == 1 else 0.1 if limits else -1.1
    else:
        value = share if source in _PARTIAL_CREDIT else float(share == 1)
    return {
        "score": value,
        "acc": float(share == 1),
        "format": float(bool(limits)),
        "timed_out": float("time" in limits),
        "over_limit": float(bool(limits - {"", "time"})),
    }


def find_program(source: str, response: str) -> str:
    if source == "code":
        text = response.strip()
        tagged = text.startswith("<think>") and text.endswith("</answer>")
        if not (tagged and "<answer>" in text.partition("</think>")[2]):
            return ""
        return "\n".join(_blocks(text.rpartition("<answer>")[2].partition("</answer>")[0]))
    blocks = _blocks(response)
    return blocks[-1] if blocks else response if source in _PARTIAL_CREDIT else ""


def _blocks(text: str) -> list[str]:
    return re.findall(r"```[\w+]*[ \t]*\r?\n(.*?)\n[ \t]*```", text, re.DOTALL)


def _run(
    program: str, tests: Tests, source: str, settings: Sandbox
) -> Generator[tuple[bool, str], None, None]:
    """For each run, whether it was right, and the limit that it broke."""
    prelude = "" if source == "code" else _PRELUDE
    preload = {"pytest": "import pytest", "call": "import json"}.get(tests.form, "")
    with open_box(choose(settings.kind)[0], settings, f"{preload}\n{prelude}") as box:
        if not tests.cases:
            secret = secrets.token_bytes(16)
            result = box.run(program, tests.form, prelude=prelude, tests=tests.text, secret=secret)
            yield result.ok and result.report == secret, result.limit
        for given, expected in tests.cases:
            if tests.form == "call":
                result = box.run(
                    program, "call", prelude=prelude, function=tests.text, arguments=given
                )
                right = same_value(result.report, expected)
            else:
                result = box.run(program, prelude=prelude, stdin=given.encode(errors="replace"))
                output = result.stdout.decode(errors="replace")
                right = output.strip() == expected.strip() or (
                    source != "code" and same_words(output, expected)
                )
            yield result.ok and right, result.limit
