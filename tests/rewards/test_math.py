from contextlib import closing
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.reward import Reward
from megarl.data.files import read_jsonl
from megarl.data.row import Row
from megarl.data.store import read_rows
from megarl.rewards.math import RULES, accepted, matches
from megarl.rewards.scorer import Scorer
from tests.support.rewards import TextPool

GSM8K, MATH = "openai/gsm8k", "lighteval/MATH"
RIGHT, WRONG, NONE = "right", "wrong", "none"


def score(source, response, truth, **settings):
    return Scorer(Reward(**settings)).score(Row("?", source, truth, {}, "here"), response)


@pytest.mark.parametrize(
    ("source", "response", "verdict"),
    [
        (GSM8K, "So 3.\n#### 4", RIGHT),
        (GSM8K, "#### 5\nNo:\n#### $4.0.", RIGHT),
        (GSM8K, "#### 4/5", WRONG),
        (GSM8K, "#### -4", WRONG),
        (GSM8K, "#### 4" + " " * 300, RIGHT),
        (GSM8K, r"It is \boxed{4}", NONE),
        (MATH, r"\boxed{1} or \boxed{\dfrac{8}{2}}.", RIGHT),
        (MATH, r"\boxed{4} or \boxed{5}", WRONG),
        (MATH, r"So $\boxed 4$.", RIGHT),
        (MATH, r"\fbox{4}", RIGHT),
        (MATH, r"\boxed{\boxed{4}}", RIGHT),
        (MATH, r"\boxed{4} but \boxed{4", NONE),
        (MATH, r"\boxed{ }", NONE),
        (MATH, "#### 4", NONE),
        ("", r"<think>\boxed{5}</think>\boxed{4}", RIGHT),
        ("", r"The template opened it.</think>\boxed{4}", RIGHT),
        ("", r"</think>\boxed{5}</think>\boxed{4}", WRONG),
        ("", r"\boxed{4}</think>So it is 4.", NONE),
        ("", r"Cut off while thinking of \boxed{4}", NONE),
        ("deepscaler", r"\boxed{4}", RIGHT),
        ("deepscaler", r"<think>\boxed{4}", NONE),
        ("test-math-aime24", r"\boxed{5}</think>\boxed{004}", RIGHT),
        ("math_dapo", "Answer: 5\nanswer: $4$\nDone.", RIGHT),
        ("math_dapo", "**Answer:** \\boxed{4}", RIGHT),
        ("math", r"\boxed{4}", RIGHT),
        ("aime2024", "\\boxed{4}\nAnswer: 5", WRONG),
        ("aime25", "Answer: 4\n" + "x" * 300, RIGHT),
        ("numina_cn_k12", "Thus the answer is $2^2$.", RIGHT),
        ("areal/math", r"</think>\boxed{4}", RIGHT),
        ("default", "#### 4\nThanks!", RIGHT),
        ("default", r"#### 4\sqrt{2}", WRONG),
        ("default", "#### 3. Summing up\nAnswer: 4", RIGHT),
        ("default", "2 + 2\nA: 4", RIGHT),
        ("default", "**Final Answer:**\n\n4\n", RIGHT),
        ("default", "So the answer is **4 apples**.", RIGHT),
        ("default", "The final answer is $4$. I hope it is correct.", RIGHT),
        ("default", "<think>5</think>\n<answer> 4 </answer>", RIGHT),
        ("default", "The answer is 4 or 5.", WRONG),
        ("default", "The answer is not 4.", WRONG),
        ("default", "The answer is 4.\nBut wait, let me see", NONE),
        ("default", "<think>Answer: 4", NONE),
        ("default", "<think>\\boxed{4}</think>I give up.", NONE),
        ("default", "1, 2, 3, 4", NONE),
        ("default", "", NONE),
    ],
)
def test_each_source_has_its_rule_and_scores(source, response, verdict):
    floor = -1 if source in ("math_dapo", "math", "aime2024", "aime25") else 0
    got = score(source, response, "4", format_score=0.25)
    assert got.value == {RIGHT: 1, WRONG: floor + 0.25, NONE: floor}[verdict]
    assert got.extras == {"acc": verdict == RIGHT, "format": verdict != NONE}


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("25", "025"),
        ("1,200", 1200),
        (r"10,\!080", "10{,}080"),
        (r"1\,000", "1000"),
        (".00001", 1e-5),
        ("1e-5", "0.00001"),
        ("0.3", 0.1 + 0.2),
        ("0.333333", r"\frac{1}{3}"),
        ("2 1/2", "2.5"),
        ("22.5", r"22\frac{1}{2}"),
        (r"\frac{1}{\sqrt2}", r"$\frac{\sqrt{2}}{2}$"),
        ("√8", r"2\sqrt2"),
        ("(x+1)^2", "x^2+2x+1"),
        (r"2\mathrm{i}+1", "1+2i"),
        ("2(1+i)", "2+2i"),
        ("x=3", "3"),
        ("x>1", r"(1,\infty)"),
        ("2,1", "1,2"),
        (r"50\%", "0.5"),
        ("50", r"50\%"),
        ("70", r"70^\circ"),
        (r"4\pi\text{ cm}^2", r"4\pi"),
        (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"),
        (r"\text{(B)}", "B"),
        (r"\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}"),
        ("7", [r"\boxed{6}", r"\boxed{7}"]),
        ("7", '["6", "7"]'),
        ("-7", "['7', '-7']"),
        ("-7", "['7' '-7']"),
        ("0.25", r"['\\frac{1}{4}', '3']"),
        ("0.25", r"['\frac{1}{4}', '3']"),
        ("72", "48 + 24 = 72\n#### 72"),
    ],
)
def test_equal_answers(answer, truth):
    assert matches(answer, truth)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("4t", "4"),  # math-verify alone accepts these seven
        ("4", "4m"),
        (r"4\text{ or 5}", "4"),
        (r"5\text{ million}", "5"),
        ("2^{-100}", "2^{-101}"),
        ("1 2", "3"),
        ("0.0000001", "0.0000002"),
        (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
        ("2 xy", "2"),
        ("3,4", "4"),
        ("1,2", "12"),
        ("1, 200", "1200"),
        ("2 1/2", "21/2"),
        ("0.33", "1/3"),
        ("3.14", r"\pi"),
        ("(2,1)", "(1,2)"),
        ("[1,2)", "(1,2)"),
        ("1/0", "1"),
        ("2 cm ^", "2"),
        pytest.param("1/" * 400 + "3", "4", id="deep"),
        ("1", "[1, 2]"),
        ("0", "['7' '-7']"),
        ("7, -7", "['7', '-7']"),
        (r"\text{}", ""),
        ("4", []),
        pytest.param("9" * 5000, "4", id="long"),
    ],
)
def test_unequal_answers(answer, truth):
    assert not matches(answer, truth)


@given(st.integers(-(10**6), 10**6), st.integers(1, 999), st.integers(2, 9), st.integers(-1, 1))
def test_fractions_match_exactly_when_they_are_equal(top, bottom, factor, error):
    answer = rf"\frac{{{top * factor + error}}}{{{bottom * factor}}}"
    assert matches(answer, str(Fraction(top, bottom))) == (error == 0)


_PIECES = [r"\boxed", r"\frac", r"\text", "</think>", "<think>", "<answer>", "</answer>", "Answer:"]


@given(st.lists(st.sampled_from([*_PIECES, "####", *"{}$\\\n 12x,./%"])), st.sampled_from([*RULES]))
def test_no_text_crashes_the_reward_or_scores_by_chance(pieces, source):
    got = score(source, r"\boxed{" + "".join(pieces) + "}", "777")
    assert (got.status, got.extras["acc"]) == ("ok", 0), got.detail


def test_published_labels(shared_data):
    """The publishers' labels are their graders', and some are wrong or doubtful."""
    doubtful = {("qwen_math", f"3-{i}") for i in range(8)} | {("qwen_math", "72-7")}
    doubtful |= {("areal", f"3-{i}") for i in (2, 7, 13)}
    doubtful |= {("areal", f"7-{i}") for i in range(16) if i not in (3, 8, 15)}
    sources = {"qwen_math": "HuggingFaceH4/MATH-500", "gsm8k": "default", "areal": "areal/math"}
    labels = {}
    with closing(TextPool(Reward(timeout_s=60.0))) as pool:
        for name, source in sources.items():
            for where, r in read_jsonl(shared_data / f"outputs/{name}.jsonl.gz"):
                labels[name, r["id"]] = r["label"]
                pool.submit((name, r["id"]), Row("?", source, r["gold"], {}, where), r["response"])
        scores = pool.collect()
    assert {one.status for one in scores.values()} == {"ok"}
    differing = {key for key, label in labels.items() if scores[key].value != label}
    assert len(labels.keys() - doubtful) == 1535
    assert differing == {key for key in doubtful if key[0] == "qwen_math"}  # wrongly false


@pytest.mark.parametrize(
    ("response", "truth", "right"),
    [
        ("She sells 9 eggs at $2.\nSo she makes $18 a day.", "18", True),
        ("She sells 9 eggs at $2.\nSo she makes $18 a day.", "9", False),
        ("The profit is **$70,000.00**.", "70000", True),
        ("#### 18\nI checked it 2 times.", "18", True),
        ("#### 9 * 2 = 18", "18", True),
        ("#### Final answer: from 9 eggs she makes $18.\nThat took 3 steps.", "18", True),
        ("#### Step 1: Eggs\n16 - 7 = 9\n#### Step 2: Money\nShe makes 9 * 2 = 18.", "18", True),
        ("It is -$5 now.", "-5", True),
        ("She has 12-5", "-5", False),
        ("It is 3/4 of them.", "4", False),
        ("It costs $.50", "0.5", True),
        ("The sizes are 1,2345", "2345", True),
        ("<think>It is 18.</think>I can't say.", "18", False),
    ],
)
def test_the_last_number_needs_no_format(response, truth, right):
    assert score("math_last_number", response, truth).value == right


def test_the_last_number_agrees_with_labels_once_the_answer_line_is_gone(shared_data):
    agreements = []
    for _, record in read_jsonl(shared_data / "outputs/gsm8k.jsonl.gz"):
        unmarked = record["response"].rpartition("\nA:")[0]
        value = score("math_last_number", unmarked, record["gold"]).value
        agreements.append(value == record["label"])
    assert sum(agreements) >= 0.99 * len(agreements)


def test_published_solutions_score_one_and_only_on_their_own_answer(shared_data):
    solutions = [r["answer"] for _, r in read_jsonl(shared_data / "math/gsm8k_test.jsonl.gz")]
    truths = [int(text.split("####")[1].replace(",", "")) for text in solutions]
    for shift, total in ((0, 1319), (1, 0)):
        pairs = zip(truths, solutions, strict=True)
        assert sum(score(GSM8K, text, truth + shift).value for truth, text in pairs) == total
    problems = [r for _, r in read_jsonl(shared_data / "math/math500.jsonl.gz")]
    assert sum(score(MATH, r["solution"], r["answer"]).value for r in problems) == 500


def test_every_real_prompt_file_can_be_scored(shared_data):
    scorer, missed = Scorer(Reward()), []
    for path in [*shared_data.glob("verl/*.parquet"), shared_data / "areal/math.jsonl.gz"]:
        rows = list(read_rows(path))
        scorer.check(rows)
        for row in rows:
            gold = "".join(accepted(row.ground_truth))
            missed += [] if scorer.score(row, rf"\boxed{{{gold}}}").value == 1 else [row.where]
    empty, unclosed_brace = missed
    assert empty.endswith("row 266") and unclosed_brace.endswith("row 1188")
