import pytest

from megarl.config.reward import Reward
from megarl.data.files import Row, read_jsonl
from megarl.errors import InputError, RunError
from megarl.rewards.scorer import Scorer

GSM8K = "openai/gsm8k"


def row(truth="4", source="default"):
    return Row("?", source, truth, {"index": 3}, "a.jsonl, line 9")


def users(tmp_path, body, head="def score(solution_str, **rest):"):
    (tmp_path / "mine.py").write_text(f"{head}\n    {body}\n")
    return Scorer(Reward(function=f"{tmp_path}/mine.py:score"))


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        (GSM8K, "So 3.\n#### 1,200", "1200", 1),
        (GSM8K, "#### 5\nNo:\n#### -4.0", -4, 1),
        (GSM8K, "#### 5", "4", 0.2),
        (GSM8K, "It is 4.", "4", 0),
        (GSM8K, r"\boxed{4}", "4", 0),
        ("deepscaler", r"\boxed{1} or \boxed{\dfrac{1}{2}}.", "0.5", 1),
        ("deepscaler", r"\boxed{\{a_{1}\}}", r"\{a_{1}\}", 1),
        ("deepscaler", r"\boxed{25}", "025", 1),
        ("deepscaler", r"\boxed{7}", [r"\boxed{6}", r"\boxed{7}"], 1),
        ("deepscaler", r"\boxed{1,2}", "12", 0.2),
        ("deepscaler", r"\boxed{4} but \boxed{4", "4", 0),
        ("deepscaler", r"\boxed{}", "", 0),
        ("default", "#### 4", "4", 1),
        ("default", "#### 3/4", "3", 0.2),
        ("default", "#### 3/4", 0.75, 1),
        ("default", "#### .00001", 1e-5, 1),
        ("default", rf"\boxed{{{'9' * 5000}}}", "4", 0.2),
    ],
)
def test_built_in_rewards(source, response, truth, score):
    got = Scorer(Reward(format_score=0.2))(row(truth, source), response)
    assert got == (score, {"acc": score == 1, "format": score > 0})


def test_gsm8ks_own_solutions_score_one(shared_data):
    solutions = [r["answer"] for _, r in read_jsonl(shared_data / "math/gsm8k_test.jsonl.gz")]
    truths = [int(text.split("####")[1].replace(",", "")) for text in solutions]
    for shift, total in ((0, 1319), (1, 0)):
        pairs = zip(truths, solutions, strict=True)
        assert sum(Scorer(Reward())(row(t + shift, GSM8K), s)[0] for t, s in pairs) == total


def test_rows_that_no_reward_can_score_are_refused():
    with pytest.raises(InputError, match=f"line 9.*Did you mean {GSM8K}"):
        Scorer(Reward()).check([row(source="openai/gsm8K")])
    with pytest.raises(InputError, match='line 9 has no "answer"'):
        Scorer(Reward()).check([row(None)])


def test_a_users_function_has_verls_signature_and_return_forms(tmp_path):
    head = "def score(data_source, solution_str, ground_truth, extra_info=None):"
    body = "return {'score': extra_info['index'], 'acc': solution_str == ground_truth, 'a': 'b'}"
    assert users(tmp_path, body, head)(row(), "4") == (3.0, {"acc": 1.0})
    assert users(tmp_path, "return len(solution_str) > 1")(row(), "44") == (1.0, {})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "ZeroDivision"),
        ("return float('nan')", "nan"),
        ("return {}", "{}"),
        ("pass", "None"),
    ],
)
def test_a_failing_reward_stops_the_run_and_names_the_row(tmp_path, body, message):
    with pytest.raises(RunError, match="line 9") as error:
        users(tmp_path, body)(row(), "4")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("def scores(**rest):", "Did you mean scores?"),
        ("def score(text):", "must take the keywords"),
        ("async def score(**rest):", "no plain function"),
        ("def score(:", "SyntaxError"),
    ],
)
def test_a_bad_function_is_refused_at_the_start(tmp_path, head, message):
    with pytest.raises(InputError) as error:
        users(tmp_path, "pass", head)
    assert message in str(error.value)


def test_extra_fields_neither_replace_the_score_nor_vanish(tmp_path):
    body = "return {'score': 1, 'reward': -5, 'judge': float('inf')}"
    assert users(tmp_path, body)(row(), "") == (1, {"extra_reward": -5, "judge": float("inf")})
