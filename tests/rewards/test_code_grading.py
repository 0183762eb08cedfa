"""Right programs earn their reward and wrong ones don't, under every source and form of tests."""

import gzip
import json
import random

import pytest

from megarl.errors import InputError
from megarl.rewards import code
from megarl.rewards.code_tests import read_tests, same_value
from tests.rewards.test_code import available, read, row
from tests.rewards.test_code_responses import (
    MUTATIONS,
    PROBLEMS,
    SOURCES,
    as_a_model_writes,
    blocks,
    in_format,
)

UNITTEST = """import unittest
class T(unittest.TestCase):
    def test_f(self):
        self.assertEqual(f(2), 6)
"""
PLAIN_CLASS = """class Cases:
    def test_zero(self): assert f(0) == 0
    def test_two(self): assert f(2) == 6
"""


@pytest.fixture(scope="module")
def settings():
    return available("auto")


@pytest.fixture
def passes(settings):
    def passes(program, truth, source="areal/code"):
        code.check(row(truth, source))
        return code.score(row(truth, source), in_format(blocks(program), source), settings)["acc"]

    return passes


def in_form(form, program, argument, result, name="f"):
    """The program, and tests that its function maps `argument` to `result`."""
    check = f"assert {name}({argument!r}) == {result!r}"
    if form == "script":
        program += f"\nprint({name}(eval(input())))"
    truths = {
        "script": {"inputs": [repr(argument)], "outputs": [str(result)]},
        "call": {"inputs": [[argument]], "outputs": [result], "fn_name": name},
        "functional": {"functional": check},
        "pytest": {"pytest": f"from solution import *\ndef test(): {check}"},
    }
    return program, truths[form]


@pytest.mark.parametrize("form", PROBLEMS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_wrapped_program_passes_and_its_mutant_fails(settings, source, form):
    rng = random.Random(f"{source} {form}")
    right, truth = PROBLEMS[form]
    wrong = right.replace(*rng.choice(MUTATIONS))
    scores = [
        code.score(row(truth, source), as_a_model_writes(*programs, source, rng), settings)["score"]
        for programs in ((right, wrong), (wrong, right))
    ]
    assert scores == ([1.1, 0.1] if source == "code" else [1, 0])


@pytest.mark.parametrize("form", PROBLEMS)
def test_a_program_gets_what_an_online_judge_gives(passes, form):
    program = """
@cache
def depth(n: int, unused: Optional[TreeNode] = None) -> int:
    return n and 1 + depth(n - 1)
def f(xs: List[int]) -> int:
    assert depth(100_000) == 100_000 and len(str(7**9000)) == 7606
    assert pow(2, 5, 7) == 4 and Fraction(1, 2) < maxsize < inf and ascii_lowercase[1] == "b"
    assert bisect.bisect(xs, 3) == bisect_left(xs, 4) and copy(xs) == xs and random.random() < 1
    return reduce(mul, deepcopy(xs)) + Counter(xs)[ListNode(3).val]"""
    assert passes(*in_form(form, program, [2, 3, 5], 31), source="code")


@pytest.mark.parametrize("form", ["call", "functional", "pytest"])
def test_a_customary_name_does_not_stand_in_for_the_program(passes, form):
    assert not passes(*in_form(form, "def other(n): pass", 4, 24, name="factorial"))


def test_tests_may_use_customary_names_but_not_test_them(passes):
    program = "def f(n): return n**0.5"
    assert passes(program, {"functional": "assert isclose(f(2), sqrt(2))"})
    assert not passes(program, {"functional": "assert f(4) == 2\nassert lcm(4, 6) == 12"})
    assert not passes(program, {"functional": "def check(g): assert g(4, 6) == 2\ncheck(gcd)"})


@pytest.mark.parametrize("form", ["script", "pytest"])
def test_endless_recursion_fails_before_the_time_limit(settings, form):
    program, truth = in_form(form, "def f(n): return f(n + 1)", 1, 1)
    result = code.score(row(truth, "taco"), blocks(program), settings)
    assert (result["score"], result["timed_out"]) == (0, 0)


def test_a_call_may_take_and_return_long_integers(passes):
    truth = {"inputs": ["1" + "0" * 5000], "outputs": ["9" * 5000], "fn_name": "f"}
    assert passes("def f(n): return n - 1", truth)
    assert not passes("def f(n): return n - 2", truth)


@pytest.mark.parametrize(
    ("returned", "expected", "right"),
    [
        ("0.7999999999999999", "0.8", True),
        ('[{"a": [1.1000000000000001e3]}, 2]', '[{"a": [1100.0000001]}, 2]', True),
        ("0.6666666666", "0.66667", True),
        ("2", "2.00000", True),
        ("1e-17", "0.0", True),
        ("NaN", "NaN", True),
        ("0.66666", "0.66667", False),
        ("0.84", "0.8", False),
        ("0.0", "1e-9", False),
        ("20000001.0", "20000000.0", False),
        ("3.0000001", "3", False),
        ("100000000000000001", "100000000000000000", False),
        ("NaN", "0.5", False),
        ("1" + "0" * 400, "0.5", False),
        ('"0.5"', "0.5", False),
        ("[0.5]", "[0.5, 0.5]", False),
    ],
)
def test_only_rounding_errors_are_forgiven_in_a_result(returned, expected, right):
    tests = read_tests({"inputs": ["0"], "outputs": [expected], "fn_name": "f"})
    assert same_value(returned.encode(), tests.cases[0][1], tests.may_be_wrapped) == right


def test_a_bare_item_passes_for_a_list_only_if_all_results_are_wrapped(settings):
    response = blocks("def f(n): return n / 10 * 3")
    for outputs, share in (([[0.3], [0.6]], 1), ([[0.3], [0.6, 0.6]], 0)):
        truth = {"inputs": [[1], [2]], "outputs": outputs, "fn_name": "f"}
        assert code.score(row(truth, "apps"), response, settings)["score"] == share


def test_lists_become_nodes_where_the_annotations_say_so(passes):
    mirror = """class Solution:
    def f(self, root: Optional[TreeNode]) -> Optional[TreeNode]:
        return root and TreeNode(root.val, self.f(root.right), self.f(root.left))"""
    trees = {"inputs": ["[1,2,3,null,4]", "[]"], "outputs": ["[1,3,2,null,null,4]", "[]"]}
    assert passes(mirror, trees | {"fn_name": "f"})
    assert not passes(mirror.replace("root.left", "None"), trees | {"fn_name": "f"})
    tail = "def f(heads: List[ListNode], i: int) -> 'ListNode': return heads[i].next"
    assert passes(tail, {"inputs": [[[[1], [2, 3, 4]], 1]], "outputs": [[3, 4]], "fn_name": "f"})


def test_an_annotation_may_name_a_class_of_the_tests(passes):
    tests = "class Node:\n    size = 2\nassert f(Node()).size == 2"
    assert passes("def f(a: Node | None) -> List[Node]: return Node()", {"functional": tests})


@pytest.mark.parametrize("form", ["call", "functional", "pytest"])
def test_a_programs_main_guard_and_own_tests_do_not_run(passes, form):
    own = UNITTEST.replace("6", "7") + "if __name__ == '__main__':\n    input()"
    assert passes(*in_form(form, f"def f(n): return 3 * n\n{own}", 2, 6))


@pytest.mark.parametrize(
    "tests",
    [
        "if __name__ == '__main__':\n    assert f(2) == 6",
        UNITTEST + "if __name__ == '__main__':\n    unittest.main(exit=False)",
        UNITTEST + "unittest.TextTestRunner().run(T('test_f'))",
        "def test_f(): assert f(2) == 6\n[g() for n, g in list(globals().items()) if 'test_' in n]",
        "def test_f(): assert f(2) == 6\ndef main(): test_f()\nmain()",
        "import asyncio\nasync def test_f(): assert f(2) == 6\nasyncio.run(test_f())",
        "def now(g): g()\n@now\ndef test_f(): assert f(2) == 6",
        PLAIN_CLASS + "[g(0) for n, g in Cases.__dict__.items() if n.startswith('test')]",
        UNITTEST + "class U(T):\n    def test_u(self): assert f(1) == 3\nunittest.main()",
        "try:\n    assert f(2) == 6\nexcept AssertionError:\n    exit(1)",
    ],
)
def test_tests_decide_however_they_are_run(passes, tests):
    own = UNITTEST.replace("class T", "class Own").replace("6", "7")
    assert passes(own + "def f(n): return 3 * n", {"functional": tests})
    assert not passes("def f(n): return n", {"functional": tests})


def test_a_program_cannot_skip_unit_tests(passes):
    program = "import unittest\ndef f(n): raise unittest.SkipTest"
    assert not passes(program, {"functional": UNITTEST + "unittest.main()"})


@pytest.mark.parametrize(
    ("form", "tests", "cause"),
    [
        ("functional", "def test_g():\n    assert g(1)", 'test_g and never run it.*"pytest"'),
        ("functional", "assert f(0) == 0\nasync def test_f(): assert f(1)", "never run"),
        ("functional", "def check(candidate): assert candidate(1)", "never run"),
        ("functional", "def test_f(): assert f(1)\ndef main(): test_f()", "never run"),
        ("functional", "class TestF:\n    def test(self): assert f(1)", "never run"),
        ("functional", "import pytest\ndef test_f(): assert f(1)\npytest.main()", "never run"),
        ("functional", "def test_f(): assert f(1)\ntest_f", "never run"),
        ("functional", "async def test_f(): assert f(1)\ntest_f()", "never run"),
        ("functional", "assert callable(f)\ndef run_tests(): assert f(1)", "never run"),
        ("functional", "if True:\n    def test_f(): assert f(1)", "never run"),
        ("functional", "def go(g):\n    def test_g(): assert g(1)\ngo(f)", "test_g and never run"),
        ("functional", PLAIN_CLASS + "Cases().test_zero()", "test_two and never run"),
        ("functional", UNITTEST, "never run"),
        ("functional", UNITTEST + "def main(): pass\nmain()", "never run"),
        ("functional", "def probe(): assert f(1)", "can't fail"),
        ("functional", "print(f(2) == 6)\nexit(0)", "can't fail"),
        ("functional", "assert (f(2) == 6, 'wrong')", "can't fail"),
        ("functional", "try:\n    assert f(1)\nexcept Exception:\n    print('no')", "can't fail"),
        ("pytest", "from solution import f\ndef test_f(): return f(2) == 6", "can't fail"),
        ("pytest", "def test_f(): assert f(2) == 6", "never import the program"),
        ("pytest", "from solution import f\nassert f(2) == 6", 'no test_ function.*"functional"'),
    ],
)
def test_tests_that_tell_no_programs_apart_are_refused(form, tests, cause):
    with pytest.raises(InputError, match=f"line 7: the tests .*{cause}"):
        code.check(row({form: tests}))


def test_cases_may_be_listed_one_by_one(passes):
    cases = [{"input": "2\n", "output": "6\n"}, {"input": "0", "output": "0"}]
    assert passes("print(3 * int(input()))", cases)
    assert not passes("print(6)", cases)
    assert passes("f = lambda n: 3 * n", [case | {"fn_name": "f"} for case in cases])
    for bad in ([], [{"input": "1"}], [cases[0] | {"testtype": "functional"}]):
        with pytest.raises(InputError, match="the ground truth has"):
            code.check(row(bad))


def test_no_test_of_humaneval_or_mbpp_is_refused(shared_data):
    for problem in read(shared_data / "code/humaneval.jsonl.gz"):
        code.check(row({"functional": f"{problem['test']}\ncheck({problem['entry_point']})"}))
    with gzip.open(shared_data / "code/mbpp_sanitized.json.gz") as file:
        for problem in json.load(file):
            code.check(row({"functional": "\n".join(problem["test_list"])}))


def test_reported_responses_get_their_scores(settings, shared_data):
    path = shared_data.parent / "found/grading.jsonl"
    if not path.exists():
        pytest.skip("needs found/grading.jsonl beside the real data")
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    cases = [case for case in cases if case.get("data_source") in code.SOURCES]
    assert cases
    for case in cases:
        problem = row(case["ground_truth"], case["data_source"])
        code.check(problem)
        assert code.score(problem, case["response"], settings)["score"] == case["expected"], case
