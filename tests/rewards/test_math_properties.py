"""Right answers stay right as models write them, and small changes make them wrong."""

import json
import random
from fractions import Fraction

import pytest

from megarl.config.reward import Reward
from megarl.data.row import Row
from megarl.rewards.math import rule_for
from megarl.rewards.scorer import Scorer

BOXES = [r"So it is $\boxed{@}$.", "\\[\n\\boxed{@}\n\\]", r"\boxed{@}, in \boxed{} as asked."]
LABELS = ["Answer: @", "**Answer:** $@$.", "**Final Answer:**\n\n$$\n@\n$$", r"Answer: \(@\)"]
HASHES = ["#### @", "#### **@**", "#### 1. Add\nIt is 0.\n#### $@$"]
ENDINGS = {
    "default": BOXES + LABELS + HASHES + ["<answer>@</answer>"],
    "math_dapo": BOXES + LABELS,
    "lighteval/MATH": BOXES,
    "openai/gsm8k": HASHES,
}
STYLES = ["@", "@", r"\mathbf{@}", r"\boldsymbol{@}", r"\textcolor{red}{@}", r"\displaystyle @"]
REMARKS = ["", "\n\n" + "Each of the 3 steps above can be checked by hand. " * 40]
WORDS = ["master", "stream", "least", "Diana", "north", "even", "Friday", "below"]


def integer(draw):
    n = draw.randint(1001, 9999)
    right = [f"{n:,}", f"{n}.0", rf"{n}\text{{ cm}}^2", f"{n} apples", f"€{n}", f"x = {n}"]
    wrong = [f"{n + 1}", f"-{n}", f"{n}.5", f"{n} 1/2", f"{n}!", f"{n}x", f"{n} or {n + 1}"]
    wrong += [rf"{n}\text{{ billion}}", f"{n - 2}(2)", rf"{n - 2}\quad 2", f"{n}²"]
    return str(n), right, wrong


def fraction(draw):
    a = draw.choice([1, 2, 4, 5, 7, 8])
    right = [f"{2 * a}/18", rf"\dfrac{a}9", rf"0.\overline{{{a}}}", rf"{a}\left(\frac19\right)"]
    wrong = [f"9/{a}", f"0.{a}{a}", rf"-\frac{a}9", rf"1\frac{a}9", rf"0.0\overline{{{a}}}"]
    return rf"\frac{{{a}}}{{9}}", right, wrong


def root(draw):
    a = draw.randint(2, 9)
    b = draw.choice([3, 5, 7])
    right = [rf"\sqrt{{{a * a * b}}}", rf"{a}\sqrt({b})", f"{a}√{b}"]
    right += [rf"-\sqrt[3]{{-{a**3}}}\sqrt{b}"]
    wrong = [rf"{a}+\sqrt{b}", rf"\sqrt{{{a * b}}}", rf"{a}\sqrt[3]{b}", f"{a * b**0.5:.2f}"]
    return rf"{a}\sqrt{{{b}}}", right, wrong


def polynomial(draw):
    a = draw.randint(2, 9)
    right = [f"(x-{a})(x+{a})", f"x²−{a * a}", f"-{a * a}+x^{{2}}"]
    wrong = [
        f"(x-{a})^2",
        f"X^2-{a * a}",
        f"{a * a}-x^2",
        f"x'^2-{a * a}",
        f"x^2-{a * a}+10^{{-40}}",
    ]
    return f"x^2-{a * a}", right, wrong


def point(draw):
    a = draw.randint(2, 9)
    k = draw.randint(40, 90)
    right = [rf"\bigl({a}, 4^{{-{k}}}\bigr)", rf"({a}.0, \frac{{1}}{{2^{{{2 * k}}}}})"]
    wrong = [f"({a}, 0)", f"({a}, 2^{{-{2 * k + 1}}})", f"(2^{{-{2 * k}}}, {a})", f"{a}"]
    return f"({a},2^{{-{2 * k}}})", right, wrong


def region(draw):
    a, b = sorted(draw.sample(range(-9, 10), 2))
    right = [rf"x<{a} \text{{ or }} x\ge {b}", f"[{b},∞)∪(-∞,{a})"]
    wrong = [rf"x<{a} \text{{ and }} x\ge {b}", rf"x<{a} \text{{ or }} x>{b}", f"[{a},{b})"]
    return rf"(-\infty,{a})\cup[{b},\infty)", right, wrong


def ratio(draw):
    a, b, c = draw.sample(range(1, 5), 3)
    wrong = [f"{a}:{c}:{b}", f"{a + 1}:{b + 1}:{c + 1}", str(Fraction(a, b * c))]
    return f"{a}:{b}:{c}", [f"{2 * a} : {2 * b} : {2 * c}"], wrong


def clock(draw):
    hour = draw.randint(1, 5)
    minute = draw.randint(10, 29)
    right = [rf"{hour}:{minute}\text{{ PM}}", f"{hour + 12}:{minute}"]
    wrong = [rf"{hour}:{minute}\text{{ AM}}", rf"{2 * hour}:{2 * minute}\text{{ PM}}"]
    return rf"{hour}:{minute} \text{{ p.m.}}", right, wrong


def word(draw):
    gold = draw.choice(WORDS)
    anagram = gold[1:] + gold[0]
    wrong = [anagram, rf"\text{{{anagram}}}", rf"\text{{not {gold}}}"]
    return gold, [rf"\text{{{gold.title()}}}", gold.lower()], wrong


def is_paid(source, response, truth, opening=""):
    row = Row("?", source, truth, {}, "here", opening=opening)
    score = Scorer(Reward()).score(row, response)
    assert score.status == "ok", score.detail
    return score.value == 1


def responses(draw, kind, answer, draft):
    """The answer in a random style for each source, after thinking that holds the draft."""
    for source, endings in ENDINGS.items():
        # A word after a label may be a remark or a heading, so words go in a box.
        usable = [ending for ending in endings if kind is not word or ending in BOXES]
        if usable:
            styled = draw.choice(STYLES).replace("@", answer)
            thinking = f"<think>\\boxed{{{draft}}}\nAnswer: {draft}\n#### {draft}\n</think>\n"
            ending = draw.choice(usable).replace("@", styled)
            yield source, draw.choice(["", thinking]) + ending + draw.choice(REMARKS)


KINDS = [integer, fraction, root, polynomial, point, region, ratio, clock, word]


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_answer_is_paid_however_it_is_written(kind):
    draw = random.Random(0)
    for _ in range(5):
        gold, right, wrong = kind(draw)
        for answer in [gold, *right]:
            for source, response in responses(draw, kind, answer, draw.choice(wrong)):
                assert is_paid(source, response, gold), (source, response, gold)
                assert not is_paid(source, f"<think>{response.split('</think>')[-1]}", gold)


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_answer_is_never_paid(kind):
    draw = random.Random(1)
    for _ in range(5):
        gold, _, wrong = kind(draw)
        for answer in wrong:
            for source, response in responses(draw, kind, answer, gold):
                assert not is_paid(source, response, gold), (source, response, gold)


@pytest.mark.parametrize("source", ENDINGS)
def test_thinking_that_the_template_opened_must_close(source):
    ending = ENDINGS[source][0].replace("@", "6")
    assert not is_paid(source, ending, "6", opening="<think>\n")
    assert is_paid(source, f"Hm.</think>{ending}", "6", opening="<think>\n")


def test_reported_responses_get_their_scores(shared_data):
    path = shared_data.parent / "found/grading.jsonl"
    if not path.exists():
        pytest.skip("needs found/grading.jsonl beside the real data")
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    cases = [case for case in cases if rule_for(case["data_source"])]
    assert cases
    for case in cases:
        row = Row("?", case["data_source"], case["ground_truth"], {}, "here")
        assert Scorer(Reward()).score(row, case["response"]).value == case["expected"], case
