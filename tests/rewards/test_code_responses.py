"""Which program a response holds. Nothing here needs a sandbox."""

import random
import textwrap
import time

import pytest

from megarl.rewards import code
from megarl.rewards.code_tests import read_tests
from megarl.rewards.fences import find_blocks

SOURCES = ("code", "areal/code", "taco")
TRIPLE = "def triple(n):\n    total = n * 3\n\n    return total"
SCRIPT = f"{TRIPLE}\nprint(triple(int(input())))"
# For each form of tests: a right program, and the tests.
PROBLEMS = {
    "script": (SCRIPT, {"inputs": ["2", "7"], "outputs": ["6", "21"]}),
    "call": (TRIPLE, {"inputs": [[2], [7]], "outputs": [6, 21], "fn_name": "triple"}),
    "functional": (TRIPLE, {"functional": "assert triple(2) == 6\nassert triple(7) == 21"}),
    "pytest": (
        TRIPLE,
        {"pytest": "from solution import triple\ndef test(): assert triple(7) == 21"},
    ),
}
LABELS = ["python", "", " python", "Python", "py", "python3", 'python title="a.py"', "python:a.py"]
LAYOUTS = [
    "```{label}\n{code}\n```",
    "```{label}\n{code}```",
    "```{label}\n{code}``` That is all.",
    "```{label}\n{code}```**Done.**",
    "```{label}\n{code}\n```Hope this helps!",
    "```{label}\n{code}\n        ```",
    "```{label}  \n{code}\n\n`````",
    "Here it is: ```{label}\n{code}\n```",
    "````{label}\n{code}\n````",
    "~~~{label}\n{code}\n~~~",
    "<details>\n```{label}\n{code}\n```</details>",
    "1. Write this:\n    ```{label}\n{indented}\n    ```",
    "- ```{label}\n{indented}\n  ```",
    "Code:\n    ```{label}\n{indented}\n    ```",
    "1. Write this:\n    ```{label}\n{code}\n    ```",
    "> ```{label}\n{quoted}\n> ```",
]
OPENERS = ["", "Let's see.", "I put it in ``` fences.", "Use ```n * 3``` here.", "```text\n2\n```"]
REMARKS = [
    "",
    "It takes constant time. " * 50,
    "It prints:\n```\n6\n```",
    "```\nInput: 2\nOutput: 6\n```",
    "```python\n# prints 6\n[6]\n```",
    "```bash\npython main.py < input.txt\n```",
    "```\npip install numpy\n```",
    "```cpp\nint main() { return 0; }\n```",
    "```python\n>>> triple(2)\n6\n```",
    "For example:\n```python\nprint(triple(5))  # the input is 5\n```",
    "```python\nfrom solution import triple\nassert triple(1) == 4\n```",
    "It costs:\n```\nTime: O(log(n))\nSpace: O(1)\n```",
    "The idea is:\n```python\nbest[k] = max(best[k - 1], 3 * k)\n```",
    "So it ends with:\n```python\nreturn 3 * count\n```",
    "The key line is:\n```python\n{second_line}\n```",
]
MUTATIONS = [("* 3", "* 2"), ("* 3", "+ 3"), ("return total", "return n"), ("(n):", "(n)")]


def fenced(program, rng):
    return rng.choice(LAYOUTS).format(
        label=rng.choice(LABELS),
        code=program,
        indented=textwrap.indent(program, "    "),
        quoted=textwrap.indent(program, "> ", lambda _: True),
    )


def in_format(answer, source, thinking=""):
    if source == "code":
        answer = f"<answer>{answer}</answer>"
    return f"<think>{thinking}</think>{answer}"


def as_a_model_writes(program, draft, source, rng):
    """A response whose answer is `program`, perhaps after `draft`."""
    second_line = program.splitlines()[1]
    remarks = [remark.replace("{second_line}", second_line) for remark in rng.sample(REMARKS, 2)]
    parts = [rng.choice(OPENERS), fenced(program, rng), *remarks]
    if rng.random() < 0.5:
        parts.insert(1, fenced(draft, rng) + "\n\nNo, that's wrong. Use this:")
    response = in_format("\n\n".join(parts), source, thinking=fenced(draft, rng))
    return response.replace("\n", rng.choice(["\n", "\r\n"]))


def find(answer, source="taco", form="script"):
    return code.find_program(source, in_format(answer, source), read_tests(PROBLEMS[form][1]))


def blocks(*programs):
    return "\nThen:\n".join(f"```python\n{program}\n```" for program in programs)


@pytest.mark.parametrize("form", PROBLEMS)
@pytest.mark.parametrize("source", SOURCES)
def test_the_last_attempt_is_found_however_it_is_wrapped(source, form):
    rng = random.Random(source + form)
    right, truth = PROBLEMS[form]
    for _ in range(100):
        wrong = right.replace(*rng.choice(MUTATIONS))
        response = as_a_model_writes(right, wrong, source, rng)
        assert code.find_program(source, response, read_tests(truth)) == right, response
        response = as_a_model_writes(wrong, right, source, rng)
        assert wrong in code.find_program(source, response, read_tests(truth)), response


@pytest.mark.parametrize("source", code.SOURCES)
def test_a_draft_inside_thinking_is_no_program(source):
    tests = read_tests(PROBLEMS["script"][1])
    draft = f"<answer>{blocks(SCRIPT)}</answer>"
    for response in (
        f"<think>{draft}",
        f"<think>{draft}</think>",
        f"<think></think><think>{draft}",
    ):
        assert code.find_program(source, response, tests) == ""


@pytest.mark.parametrize(
    "program",
    [
        'print("```")',
        "print(input().replace('```python', '```'))",
        'def f():\n    """Use:\n    ```python\n    f()\n    ```\n    """',
        'print("""a\n  \n\tb""")',
    ],
)
def test_strings_stay_as_they_are(program):
    assert [block.text for block in find_blocks(blocks(program))] == [program]


def test_a_block_may_fill_one_line_or_stay_open():
    assert find("So: ```python print(3 * int(input()))```") == "print(3 * int(input()))"
    assert find(f"```python\n{SCRIPT}") == SCRIPT
    assert find(blocks(SCRIPT) + "\nNo:\n```python\nprint(int(inp") == "print(int(inp"


def test_only_the_contest_sources_take_a_response_with_no_fence():
    assert [find("x = 1", source) for source in SOURCES] == ["", "", "x = 1"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("form", "parts"),
    [
        ("script", [TRIPLE, "print(triple(int(input())))"]),
        ("script", ["n = int(input())", "print(n * 3)"]),
        ("script", ["def main():\n    print(3 * int(input()))", "main()"]),
        ("script", ["seed(1)\ndef main():\n    print(3 * int(input()))", "main()"]),
        ("functional", ["seen = [1]\ndef triple(n): return seen[-1] * n", "seen.append(3)"]),
        ("call", ["def mul(a):\n    return 3 * a", "def triple(n):\n    return mul(n)"]),
        ("functional", ["def triple(n):\n    return g(n)", "def g(a):\n    return 3 * a"]),
        ("pytest", ["K = 3\ntriple = lambda n: K * n", "K = 4"]),
        ("call", ["def g(): return 3\ndef triple(n): return g() * n", "def g(): pass\ntriple(1)"]),
    ],
)
def test_a_program_may_come_in_parts(source, form, parts):
    assert find(blocks(*parts), source, form) == "\n".join(parts)


@pytest.mark.parametrize("source", SOURCES)
def test_a_replaced_draft_does_not_come_back(source):
    draft = "import sys\ninput = sys.stdin.readline\nprint(input())"
    final = "print(input(), file=sys.stdout)"
    assert find(blocks(draft, final), source) == final
    method = "class Solution:\n    def triple(self, n): return 3 * n"
    assert find(blocks(method, "def triple(n): pass"), source, "call") == "def triple(n): pass"
    assert find(blocks(SCRIPT, "print(6)"), source).endswith("print(6)")


def test_only_code_joins_blocks_that_nothing_needs():
    answer = blocks("seed(1)", SCRIPT)
    assert [find(answer, source) for source in SOURCES] == [f"seed(1)\n{SCRIPT}", SCRIPT, SCRIPT]


@pytest.mark.parametrize(
    "piece", ["`", "``` ", "> ", "(", "-", "a+", "\0", '"""', "```py ", "```py\nf()\n```\n"]
)
def test_a_response_that_repeats_itself_is_read_quickly(piece):
    flood = piece * (30_000 // len(piece))
    start = time.process_time()
    find(f"{blocks(SCRIPT, flood + '1')}\n{flood}")
    assert time.process_time() - start < 5
