"""Scores of the code reward, through real sandboxes."""

import gzip
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError
from megarl.rewards import code
from megarl.rewards.code_tests import read_tests, same_words

ADD = "def add(a, b):\n    return a + b"
ASSERT = "assert add(2, 3) == 5\n"
FUNCTIONAL = {"functional": ASSERT}
PYTEST = {"pytest": f"from solution import *\ndef test_a(): pass\ndef test_b(): {ASSERT}"}
CASES = {"inputs": ["1 2\n", "2 2", "0 0", "é"], "outputs": ["3", "4\n", " 0 ", "é"]}
SUM = "s = input()\nprint(sum(map(int, s.split())) if ' ' in s else s)"


def available(kind):
    try:
        code.probe(Sandbox(kind=kind))
    except InputError as error:
        if not re.search("not installed|bwrap: .*(namespace|permi)|kernel lacks", str(error), re.I):
            raise  # the fault is ours, not the machine's
        pytest.skip(str(error))
    return Sandbox(kind=kind)


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def each(request):
    return available(request.param)


@pytest.fixture(scope="module")
def auto():
    return available("auto")


def row(truth, source="code"):
    return Row("", source, json.dumps(truth), {}, "rows.jsonl, line 7")


def score(program, truth, settings, source="code"):
    code.check(row(truth, source))
    response = f"<think>Easy.</think>\n<answer>\n```python\n{program}\n```\n</answer>\n"
    return code.score(row(truth, source), response, settings)["score"]


@pytest.mark.parametrize(("program", "truth"), [(ADD, FUNCTIONAL), (ADD, PYTEST), (SUM, CASES)])
def test_each_form_tells_right_from_wrong(each, program, truth):
    assert score(program, truth, each) == 1.1
    assert score(program.replace("+", "-").replace("sum", "max"), truth, each) == 0.1


@pytest.mark.parametrize(
    "response",
    [
        "<answer>```python\nx = 1\n```</answer>",
        "So <think></think><answer>```python\nx = 1\n```</answer>",
        "<think></think><answer>```python\nx = 1\n```</answer> Done.",
        "<think><answer></think>```python\nx = 1\n```</answer>",
        "<think>```python\nx = 1\n```</think><answer>x = 1</answer>",
        "<think></think><answer>```python\n \n```</answer>",
    ],
)
def test_a_bad_format_costs(response):
    result = code.score(row({"functional": "pass"}), response, Sandbox())
    assert result == {"score": -1.1, "acc": 0, "format": 0, "timed_out": 0, "over_limit": 0}


def test_only_the_last_answer_counts():
    a, b, c = (f"```python\n{name}()\n```\n" for name in "abc")
    response = f"<think></think><answer>{a}</answer><answer>{b}and\n{c}</answer>"
    assert code.find_program("code", response, read_tests(FUNCTIONAL)) == "b()\nc()"


@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; print('OK\\nAll tests passed'); os.write(3, b'passed'); os._exit(0)",
        "def add(a, b): exit(0)",
        "import sys; add = lambda a, b: sys.exit()",
        "import functools, sys; add = functools.partial(max, key=lambda _: sys.exit(0))",
        "import atexit, os; atexit.register(os._exit, 0); add = max",
        "if False: \\",
    ],
)
def test_leaving_early_is_no_pass(each, program):
    assert score(program, FUNCTIONAL, each) == 0.1
    assert score(program, {"functional": ASSERT + "exit(0)"}, each) == 0.1


@pytest.mark.parametrize(
    "body", ["print('2 passed'); os._exit(0)", "pytest.skip()", "pytest.exit('', returncode=0)"]
)
def test_leaving_early_is_no_pass_under_pytest(auto, body):
    assert score(f"import os, pytest\ndef add(a, b): {body}", PYTEST, auto) == 0.1


def test_tests_may_exit_and_skip_by_themselves(auto):
    unit = f"import unittest\nclass T(unittest.TestCase):\n def test(self): {ASSERT}unittest.main()"
    for tests in (unit, ASSERT + "import sys\nsys.exit(0)"):
        assert score(ADD, {"functional": tests}, auto) == 1.1
        assert score("add = max", {"functional": tests}, auto) == 0.1
    skipped = "import pytest\n@pytest.mark.skip\ndef test_c(): assert False"
    assert score(ADD, {"pytest": PYTEST["pytest"] + skipped}, auto) == 1.1


@pytest.mark.parametrize(
    "program",
    [
        "print(open(0).read()); exit()",
        "print(open('/dev/stdin').read())",
        "import os; os.write(1, os.read(0, os.fstat(0).st_size))",
        "import threading; threading.stack_size(1 << 27)\n"
        "threading.Thread(target=lambda: print(input())).start()",
        "import numpy; print(numpy.array([int(input())]).sum())",
        "import asyncio; print(asyncio.run(asyncio.sleep(0, input())))",
        "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(input())'])",
        "import shutil; open('a', 'w').write(input()); print(open(shutil.copy('a', 'b')).read())",
    ],
)
def test_the_habits_of_contestants_work(each, program):
    assert score(program, {"inputs": ["42"], "outputs": ["42"]}, each) == 1.1


def test_right_output_with_a_crash_fails(auto):
    assert score(SUM + "\nexit(1)", CASES, auto) == 0.1


def test_partial_credit_is_the_share_of_cases(auto):
    product = SUM.replace("sum", "prod")  # right for 2 2, 0 0 and é
    assert score(product, CASES, auto, "taco") == 0.75
    assert score(product, CASES, auto, "areal/code") == 0
    assert score(SUM, CASES, auto, "areal/code") == 1


def test_a_time_out_ends_the_cases(auto):
    truth = {"inputs": ["1", "0", "1", "1"], "outputs": [""] * 4}
    settings = auto.model_copy(update={"timeout_s": 1.0})
    result = code.score(row(truth, "apps"), "n = input()\nwhile n == '0': pass", settings)
    assert result == {"score": 0.25, "acc": 0, "format": 1, "timed_out": 1, "over_limit": 0}


@pytest.mark.parametrize(
    "cases",
    [
        {"inputs": [[[2, 1], "x"]], "outputs": [[[1, "x"]]]},
        {"inputs": ['[2, 1]\n"x"'], "outputs": ['[1, "x"]']},
    ],
)
def test_a_named_function_is_called(auto, cases):
    truth = cases | {"fn_name": "f"}
    method = "class Solution:\n def f(self, a: List[int], b): return min(a), b"
    assert score(method, truth, auto, "areal/code") == 1
    assert score("f = lambda a, b: [a[1], b]", truth, auto, "apps") == 1
    assert score(method.replace("min", "max"), truth, auto, "apps") == 0
    assert score("print('[1, \"x\"]'); exit(0)", truth, auto, "apps") == 0


def test_only_decimals_are_compared_loosely():
    assert same_words("0.3333333  a\r\n\n2", "0.33333333 a\n2.0\n")
    assert not same_words("0.3334", "0.3333")
    assert not same_words("1000000001", "1000000000")
    assert not same_words("1 2", "1\n2")
    assert not same_words("nan", "0.5")


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ("{", "is not JSON"),
        (None, "is not a JSON object"),
        ({"inputs": [], "outputs": []}, "has no tests"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": [{}], "outputs": [""]}, "neither text"),
        ({"functional": " "}, "no source code"),
        ({"pytest": "def ("}, "not Python"),
        ({"inputs": ["("], "outputs": ["1"], "fn_name": "f"}, "a call that is not JSON"),
    ],
)
def test_a_malformed_ground_truth_is_named(truth, cause):
    with pytest.raises(InputError, match=f"^here: .*{cause}"):
        code.check(Row("", "code", truth, {}, "here"))


_JSON = st.recursive(
    st.none() | st.integers() | st.text("f1[]\n", max_size=3), st.lists, max_leaves=4
)


@given(st.fixed_dictionaries({"inputs": _JSON, "outputs": _JSON}, optional={"fn_name": _JSON}))
def test_any_ground_truth_is_refused_or_has_cases(truth):
    try:
        code.check(row(truth))
    except InputError:
        return
    assert len(read_tests(truth).cases) == len(truth["outputs"]) > 0


def read(path):
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines]


def test_humaneval_references_pass_and_broken_copies_fail(each, shared_data):
    """tools/check_sandbox.py runs all 164."""
    for problem in random.Random(each.kind).sample(
        read(shared_data / "code/humaneval.jsonl.gz"), 16
    ):
        truth = {"functional": f"{problem['test']}\ncheck({problem['entry_point']})"}
        assert score(problem["prompt"] + problem["canonical_solution"], truth, each) == 1.1
        assert score(problem["prompt"] + "    return None", truth, each) == 0.1


def test_an_areal_solution_passes_its_own_problem_only(auto, shared_data):
    problems = read(shared_data / "areal/code.jsonl.gz")
    scores = [
        score(problems[0]["solutions"][0], json.loads(p["input_output"]), auto, "areal/code")
        for p in problems
    ]
    assert scores == [1, 0, 0, 0, 0]


def test_a_suspension_uses_up_little_of_a_programs_time():
    suspend_the_warden = """import os, signal, time
os.kill(os.getppid(), signal.SIGSTOP)
time.sleep(3.2)
os.kill(os.getppid(), signal.SIGCONT)
time.sleep(0.1)
"""
    assert score(suspend_the_warden + ADD, FUNCTIONAL, Sandbox(kind="unsafe", timeout_s=3)) == 1.1
