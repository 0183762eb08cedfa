"""The ways to run a program, inside its own confined process.

A form with tests writes the job's secret to descriptor 3 only when they have all run and passed,
so that neither an exit status nor a printed line can pass for it.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REPORT = 3
PROGRAM, TESTS = "solution.py", "test_solution.py"


def script(job: dict[str, Any], name: str = "__main__") -> dict[str, Any]:
    module = sys.modules[name] = type(sys)(name)
    vars(module).update(__file__=os.path.abspath(PROGRAM), __builtins__=builtins)
    exec(job["prelude"], vars(module))
    exec(compile(job["program"], PROGRAM, "exec", dont_inherit=True), vars(module))
    return vars(module)


def functional(job: dict[str, Any]) -> None:
    # Compiled apart, so that the program's last line can't swallow the tests.
    tests = compile(job["tests"], TESTS, "exec", dont_inherit=True)
    names = script(job)
    try:
        exec(tests, names)
    except SystemExit as stop:
        if stop.code or not _is_the_tests_own(stop, job["tests"]):
            raise
    os.write(REPORT, job["secret"])


def _is_the_tests_own(stop: SystemExit, tests: str) -> bool:
    """Tests may end with `sys.exit(0)` or `unittest.main()`."""
    import re
    import traceback

    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(stop.__traceback__)][1:]
    if not all(name.endswith((TESTS, "unittest/main.py", "_sitebuiltins>")) for name, _ in frames):
        return False
    last = [line for name, line in frames if name == TESTS][-1]
    return bool(re.search(r"\b(exit|quit|SystemExit|main)\b", tests.split("\n")[last - 1]))


class _Tally:
    """A pytest plug-in. A program can skip a test too, so only marked tests are excused."""

    def __init__(self, tests: str) -> None:
        self.marks = [mark for mark in ("skip", "skipif", "xfail") if f"mark.{mark}" in tests]
        self.owed: set[str] = set()
        self.passed: set[str] = set()

    def pytest_collection_finish(self, session: Any) -> None:
        self.owed = {
            item.nodeid
            for item in session.items
            if not any(item.get_closest_marker(mark) for mark in self.marks)
        }

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid)


def pytest(job: dict[str, Any]) -> None:
    from pytest import main

    tally = _Tally(job["tests"])
    options = "-qxs --tb=no --assert=plain -p no:cacheprovider -c /dev/null --rootdir=."
    status = main([*options.split(), "--confcutdir=.", TESTS], [tally])
    if status == 0 and tally.passed and tally.owed <= tally.passed:
        os.write(REPORT, job["secret"])
    sys.exit(status)


def call(job: dict[str, Any]) -> None:
    """Reports what a function returns. The right value never enters the sandbox."""
    import json

    names, name = script(job, "solution"), job["function"]
    is_method = hasattr(names.get("Solution"), name)
    function = getattr(names["Solution"](), name) if is_method else names[name]
    result = json.dumps(function(*job["arguments"]), default=lambda value: value.tolist())
    with open(REPORT, "w") as report:
        report.write(result)
