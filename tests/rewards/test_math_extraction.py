"""Where each source finds the answer in a response."""

import pytest

from megarl.rewards.math import RULES, matches

DEFAULT = "default"
GSM8K = "openai/gsm8k"
MATH = "lighteval/MATH"
DAPO = "math_dapo"
LABELLED = (DEFAULT, DAPO)
HASHED = (DEFAULT, GSM8K)
BOXED = (DEFAULT, DAPO, MATH)


def is_paid(source, response, truth):
    answer = RULES[source].extract(response)
    return answer is not None and matches(answer, truth)


# Each response gives 35 as its answer, and is paid for nothing else that it holds.
GIVE_35 = [
    (LABELLED, "Answer: 35. This follows from 5 x 7."),
    (LABELLED, "Answer: 35, because 5 x 7 is that."),
    (LABELLED, "**Answer: 35**"),
    (LABELLED, "**Answer**: *35*"),
    (LABELLED, "__Answer:__ 35"),
    (LABELLED, "Answer：35"),
    (LABELLED, "Answer: <b>35</b>"),
    (LABELLED, "Answer: **$35$**."),
    (LABELLED, "Answer: **35** apples"),
    (LABELLED, "Answer: \\(35\\). Check: 5 x 7."),
    (LABELLED, "Answer:\n\\[\n35\n\\]\nThat is 5 x 7."),
    (LABELLED, "Answer:\n```\n35\n```"),
    (LABELLED, "Answer:\n```text\n35\n```"),
    (LABELLED, "Answer:\r\n35\r\n"),
    (LABELLED, "### Final Answer\n35"),
    (LABELLED, "> **Answer:**\n> 35"),
    (LABELLED, "$\\text{Answer: } 35$"),
    (LABELLED, "\\textbf{Answer: 35}"),
    (LABELLED, "Answer: 35 ✅"),
    (LABELLED, "Answer: 35<|im_end|>"),
    (LABELLED, "<answer>Answer: 35</answer>"),
    (LABELLED, "Answer: The area is 35."),
    (LABELLED, "Answer: the area is\n$$\n35\n$$"),
    (LABELLED, "Answer: 35\nWhy I trust this answer: it fits."),
    (LABELLED, "Answer: 7\nI slipped. It is \\boxed{35}."),
    (LABELLED, "\\boxed{7} is a factor.\nAnswer: 35"),
    (LABELLED, "\\boxed{7} is a factor.\nAnswer: The area is 35"),
    (LABELLED, "\\boxed{35}\nAnswer: see the box above"),
    (LABELLED, "\\boxed{35}\nAnswer:"),
    (LABELLED, "\\boxed{35}\nLet us check the answer: 35/5 = 7"),
    (LABELLED, "Answer: 35\n\nNote on the answer: 7 divides it."),
    (LABELLED, "Answer: 35\nNo other value works."),
    (LABELLED, "Answer: 35\nWait, let me verify. Yes."),
    (LABELLED, "Answer: 35\nI leave \\boxed{} empty."),
    (LABELLED, "Answer: 35\nThe answer is divisible by 7."),
    (LABELLED, "Answer: 35\nI was told to end with Answer: $Answer"),
    ((DEFAULT,), "\\boxed{35}. If we had 1 row, the answer is 7."),
    ((DEFAULT,), "\\boxed{7}. Sorry, the correct answer is 35."),
    ((DEFAULT,), "The answer is 7. No, the answer is actually 35."),
    ((DEFAULT,), "The answer is 35. This answer is unique."),
    ((DEFAULT,), "<answer>7</answer> <answer>35</answer> in <answer></answer> tags."),
    (HASHED, "#### *35*"),
    (HASHED, "#### `35`"),
    (HASHED, "#### $35$"),
    (HASHED, "#### \\(35\\)"),
    (HASHED, "#### **$35.00**"),
    (HASHED, "**#### 35**"),
    (HASHED, "#### €35"),
    (HASHED, "#### \\boxed{35}"),
    (HASHED, "####35"),
    (HASHED, "####\n35"),
    (HASHED, "#### 35 ####"),
    (HASHED, "#### 35%"),
    (HASHED, "#### 35 Apples"),
    (HASHED, "#### 35 km/h\nThat is fast."),
    (HASHED, "#### 35. I hope this helps!"),
    (HASHED, "#### 35 (since 5 x 7)"),
    (HASHED, "#### 34 2/2\n#### 35"),
    (HASHED, "#### 5. Multiply\n5 x 7\n#### 35"),
    (HASHED, "#### 35\n#### 7. Notes\nNone."),
    (HASHED, "#### 35\n#### Explanation\n5 x 7"),
    (BOXED, "\\boxed{35}, in \\boxed{ } or \\boxed{\\,} or \\boxed{\\text{}}."),
    (BOXED, "\\boxed{35}, in \\boxed{...} as in \\boxed{your answer}."),
    (BOXED, "\\boxed{35}, in \\boxed as asked, for $5."),
    (BOXED, "\\boxed{7 \\cdot \\boxed{5}}"),
    (BOXED, "\\boxed{7 is cut. \\boxed {35}"),
    (BOXED, "\\boxed{\\text{Answer: } 35}"),
    (BOXED, "\\boxed{\n35\n}"),
]
GIVE_NO_35 = [
    (LABELLED, "Answer: 35 or 36"),
    (LABELLED, "Answer: 35 (or 36)"),
    (LABELLED, "Answer: **35** or **36**"),
    (LABELLED, "Answer: $$35$$ or $$36$$"),
    (LABELLED, "Answer: 35. Or maybe 36."),
    (LABELLED, "Answer: 35\nor 36"),
    (LABELLED, "Answer:\n35\n36"),
    (LABELLED, "Answer:\n$$\n35\n+1\n$$"),
    (LABELLED, "Answer: 35\nNo, that is wrong."),
    (LABELLED, "Answer: 35. Actually, it's 36."),
    (LABELLED, "Answer: 35, which is wrong"),
    (LABELLED, "Answer: -35"),
    (LABELLED, "Answer: **-35**"),
    (LABELLED, "Answer: - 35"),
    (LABELLED, "Answer: 35.5"),
    (LABELLED, "Answer: 35!"),
    (LABELLED, "Answer: 3**5"),
    (LABELLED, "Answer: The area is not 35."),
    (LABELLED, "Answer: it is 36 or it is 35"),
    (LABELLED, "Wrong answer: 35"),
    (LABELLED, "\\boxed{35}\nAnswer: none"),
    (LABELLED, "Answer: 35\nAnswer: unknown"),
    ((DEFAULT,), "A: 35\nB: 36"),
    ((DEFAULT,), "The answer is 35.\nLet me check. Hmm, 5 x 8"),
    ((DEFAULT,), "The answer is 35. No, the answer is not 35."),
    ((DEFAULT,), "I doubt that the answer is 35 or 36"),
    ((DEFAULT,), "<answer>35"),
    ((DEFAULT,), "<answer>35</answer> I slipped.\nAnswer: 36"),
    (HASHED, "#### 35 1/2"),
    (HASHED, "#### 35½"),
    (HASHED, "#### 35\\frac{1}{2}"),
    (HASHED, "#### 35 or 36"),
    (HASHED, "#### 35, 36"),
    (HASHED, "#### 3,5"),
    (HASHED, "#### 35-36"),
    (HASHED, "#### 35 + 1"),
    (HASHED, "#### 35 x 2 = 70"),
    (HASHED, "#### 35^2"),
    (HASHED, "#### 35e3"),
    (HASHED, "#### 35k"),
    (HASHED, "#### 35:30"),
    (HASHED, "#### 35 million"),
    (HASHED, "#### -$35"),
    (HASHED, "#### $-35"),
    (HASHED, "#### −35"),
    (HASHED, "#### 35. Add the tip"),
    (HASHED, "#### 35) Add the tip.\nIt is 2."),
    (HASHED, "#### 35: add the tip\nIt is 2."),
    (HASHED, "#### **35. Add the tip**\nIt is 2."),
    (HASHED, "#### 35 Adding the tip\nIt is 2."),
    (HASHED, "#### 34. Find it.\nIt is 3.\n#### 35. Add the tip."),
    (HASHED, "##### 35. Add\nIt is 2."),
    (BOXED, "\\boxed{-\\boxed{35}}"),
    (BOXED, "\\boxed{35} or rather \\boxed{\\{\\}}"),
    (BOXED, "\\boxed{35} \\boxed{36} \\boxed{}"),
]


@pytest.mark.parametrize(("sources", "response"), GIVE_35)
def test_the_final_answer_is_found(sources, response):
    for source in sources:
        paid = [truth for truth in ("5", "7", "35") if is_paid(source, response, truth)]
        assert paid == ["35"], source


@pytest.mark.parametrize(("sources", "response"), GIVE_NO_35)
def test_a_number_that_is_not_the_final_answer_is_not_paid(sources, response):
    assert not [source for source in sources if is_paid(source, response, "35")]


@pytest.mark.parametrize(
    ("source", "response", "truth"),
    [
        (GSM8K, "#### -\\$1,250.50", "-1250.5"),
        (GSM8K, "#### 3 1/4 cups", "3.25"),
        (GSM8K, "#### \\frac{1}{4}", "0.25"),
        (DAPO, "Answer: Yes\nBecause it is.", "yes"),
        (DAPO, "Answer: 4:30 p.m. That is late.", "4:30 pm"),
        (DAPO, "Answer: \\{1, 2\\}", "2,1"),
        (DAPO, "Answer: $\\emptyset$", "\\{\\}"),
        (DAPO, "Answer: 0.666...", "2/3"),
        (DAPO, "\\boxed{1}\nAnswer: \\dfrac{\\pi}{2}", "\\pi/2"),
        (DEFAULT, "The answer is Paris.\nIt lies on the Seine.", "Paris"),
        (DEFAULT, "It is odd.\n#### no", "No"),
    ],
)
def test_other_kinds_of_answer_are_found(source, response, truth):
    assert is_paid(source, response, truth)


@pytest.mark.parametrize("source", RULES)
def test_a_draft_in_thinking_is_no_answer(source):
    draft = "\\boxed{35}\nAnswer: 35\n#### 35\n<answer>35</answer>\n"
    final = "\\boxed{8}\n#### 8"
    extract = RULES[source].extract
    assert extract(f"<think>{draft}") is None
    assert extract(f"<thinking>{draft}") is None
    assert extract(f"<think>\n\n</think>\n\n<think>{draft}") is None
    assert extract(f"<think>{draft}</think>I cannot tell.") is None
    assert extract(f"<think>{draft}</think>{final}") == "8"
    assert extract(f"{draft}</think>{final}") == "8"
    assert extract(f"<think></think><think>{draft}</think>{final}") == "8"


_DEGENERATE = [
    *(
        "\\boxed{",
        "\\boxed{}",
        "\\boxed ",
        "{",
        "}",
        "(",
        "\\",
        " ",
        "\n",
        "*",
        "#",
        "$$",
        "1",
        "1,",
    ),
    *(
        "1.",
        "a ",
        "Answer: ",
        "Answer: a\n",
        "answer is the ",
        "#### 1. A\n",
        "<answer>",
        "</think>",
    ),
    *("\\frac", "\\text{", "^", "±", "x=", "```", "\\[", "but ", "1 "),
]


@pytest.mark.parametrize("piece", _DEGENERATE)
def test_a_degenerate_response_is_refused(piece):
    """At this length, a quadratic search would hang the test."""
    run = piece * (100_000 // len(piece))
    nested = "\\boxed{" * 7000 + run + "}" * 7000
    short = piece * (190 // len(piece))  # short enough to be parsed
    for response in (f"Answer: {run}", f"#### 2\n{run}", nested, f"Answer: {short}"):
        assert not is_paid(DEFAULT, response, "35")
