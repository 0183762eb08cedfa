"""The ways to run a program, inside its own confined process.

A form with tests writes the job's secret to descriptor 3 only when they have all run and passed,
so that neither an exit status nor a printed line can pass for it.
"""

from __future__ import annotations

import builtins
import os
import resource
import sys

from . import nodes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REPORT = 3  # a descriptor
PROGRAM = "solution.py"
TESTS = "test_solution.py"
_RECURSION_LIMIT = 250_000  # any higher, and an endless recursion takes seconds to fail
_STACK_BYTES = 256 << 20  # for recursion through C, as with `functools.cache`


def _prepare(job: dict[str, Any]) -> None:
    """Gives the program what online judges do: deep recursion, long integers, customary names."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft != resource.RLIM_INFINITY and soft < _STACK_BYTES:
        size = _STACK_BYTES if hard == resource.RLIM_INFINITY else min(_STACK_BYTES, hard)
        resource.setrlimit(resource.RLIMIT_STACK, (size, hard))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    sys.set_int_max_str_digits(0)
    # As built-ins they serve any module, and are never taken for the program's own names.
    vars(builtins).update(ListNode=nodes.ListNode, TreeNode=nodes.TreeNode)
    exec(job["prelude"], vars(builtins))


def script(job: dict[str, Any], name: str = "__main__") -> dict[str, Any]:
    """Runs the program as the module `name`, and returns its globals."""
    _prepare(job)
    module = type(sys)(name)
    sys.modules[name] = module
    vars(module).update(__file__=os.path.abspath(PROGRAM), __builtins__=builtins)
    exec(compile(job["program"], PROGRAM, "exec", dont_inherit=True), vars(module))
    return vars(module)


def functional(job: dict[str, Any]) -> None:
    """Runs the program as an import, then the tests as the main script, in the same module."""
    # Compiled apart, so that the program's last line can't swallow the tests.
    tests = compile(job["tests"], TESTS, "exec", dont_inherit=True)
    names = script(job, "solution")
    names["__name__"] = "__main__"
    sys.modules["__main__"] = sys.modules["solution"]
    if "unittest" in job["tests"]:
        _make_unittest_strict(names, may_skip="skip" in job["tests"].lower())
    try:
        exec(tests, names)
    except SystemExit as stop:
        if stop.code or not _is_the_tests_own(stop, job["tests"]):
            raise
    os.write(REPORT, job["secret"])


def _make_unittest_strict(names: dict[str, Any], may_skip: bool) -> None:
    """Only the row's tests run, and a failure ends the process even with `main(exit=False)`."""
    import unittest

    for name, value in list(names.items()):
        is_test_case = isinstance(value, type) and issubclass(value, unittest.TestCase)
        if name == "load_tests" or (is_test_case and value.__module__ == "solution"):
            del names[name]
    run = unittest.TextTestRunner.run

    def run_or_exit(runner: Any, suite: Any) -> Any:
        result = run(runner, suite)
        if not (result.testsRun and result.wasSuccessful()) or (result.skipped and not may_skip):
            sys.exit(1)
        return result

    unittest.TextTestRunner.run = run_or_exit  # type: ignore[method-assign, assignment]


def _is_the_tests_own(stop: SystemExit, tests: str) -> bool:
    """Whether the tests exited, by `sys.exit(0)` or `unittest.main()`, and not the program."""
    import re
    import traceback

    _, *frames = traceback.walk_tb(stop.__traceback__)  # the first is this module's
    test_lines = []
    for frame, line_number in frames:
        file_name = frame.f_code.co_filename
        if not file_name.endswith((TESTS, "unittest/main.py", "_sitebuiltins>")):
            return False
        if file_name == TESTS:
            test_lines.append(line_number)
    last_line = tests.split("\n")[test_lines[-1] - 1]
    return bool(re.search(r"\b(exit|quit|SystemExit|main)\b", last_line))


class _Tally:
    """A pytest plug-in that records which tests must pass, and which have.

    A program can skip a test too, so only marked tests are excused.
    """

    def __init__(self, tests: str) -> None:
        self.marks = [mark for mark in ("skip", "skipif", "xfail") if f"mark.{mark}" in tests]
        self.required: set[str] = set()
        self.passed: set[str] = set()

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Drops the program's own tests, which `from solution import *` brings in."""
        items[:] = [item for item in items if item.location[0] != PROGRAM]

    def pytest_collection_finish(self, session: Any) -> None:
        self.required = {
            item.nodeid
            for item in session.items
            if not any(item.get_closest_marker(mark) for mark in self.marks)
        }

    def pytest_runtest_makereport(self, call: Any) -> None:
        if call.excinfo and call.excinfo.errisinstance(RecursionError):
            os._exit(1)  # pytest would take minutes to describe so many frames

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid)


def pytest(job: dict[str, Any]) -> None:
    """Runs the tests with pytest. They import the program themselves."""
    from pytest import main

    _prepare(job)
    tally = _Tally(job["tests"])
    options = "-qxs --tb=no --assert=plain -p no:cacheprovider -c /dev/null --rootdir=."
    status = main([*options.split(), "--confcutdir=.", TESTS], [tally])
    if status == 0 and tally.passed and tally.required <= tally.passed:
        os.write(REPORT, job["secret"])
    sys.exit(status)


def call(job: dict[str, Any]) -> None:
    """Reports what a function returns. The right value never enters the sandbox."""
    import json

    names = script(job, "solution")
    name = job["function"]
    is_method = hasattr(names.get("Solution"), name)
    function = getattr(names["Solution"](), name) if is_method else names[name]
    result = json.dumps(nodes.call_with_nodes(function, job["arguments"]), default=nodes.as_list)
    with open(REPORT, "w") as report:
        report.write(result)
