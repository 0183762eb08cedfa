import json

import pytest
from pydantic import ValidationError

from megarl.config.reward import Reward
from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError
from megarl.rewards.scorer import Score, Scorer, time_limit


def row(truth="4", source="default"):
    return Row("?", source, truth, {"index": 3}, "a.jsonl, line 9")


def users(tmp_path, body, head="def score(solution_str, **rest):", **settings):
    (tmp_path / "mine.py").write_text(f"import numpy as np\n{head}\n    {body}\n")
    return Scorer(Reward(function=f"{tmp_path}/mine.py:score", **settings))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(source="openai/gsm8K"), "line 9.*Did you mean openai/gsm8k"),
        (row(None), 'line 9 has no "answer"'),
        (row({"a": 1}), "line 9.*neither text nor a number"),
        (row("4", "code"), "line 9.*ground truth"),
    ],
)
def test_rows_that_no_reward_can_score_are_refused(tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        Scorer(Reward()).check([row(), bad])
    users(tmp_path, "return 1").check([bad])  # a user's function takes any row


def test_the_sandbox_is_tried_once_and_only_for_code():
    scorer = Scorer(Reward(sandbox=Sandbox(kind="unsafe")))
    scorer.check([row(), row("even", "parity")])
    assert scorer.notes == []
    for _ in range(2):
        scorer.check([row(json.dumps({"functional": "assert f() == 1"}), "code")] * 2)
    assert len(scorer.notes) == 1 and "unsafe" in scorer.notes[0]


def test_the_time_limit_suits_the_reward():
    limits = [time_limit(Reward(), row(source=source)) for source in ("aime", "code")]
    assert limits == [5, 600]
    assert time_limit(Reward(function="a.py"), row()) == 600
    assert time_limit(Reward(timeout_s=2.0), row()) == 2


def test_a_users_function_has_verls_signature_and_the_kwargs(tmp_path):
    head = "def score(data_source, solution_str, ground_truth, extra_info, bonus):"
    body = "return extra_info['index'] + bonus + int(solution_str + ground_truth)"
    assert users(tmp_path, body, head, kwargs={"bonus": 100}).score(row(), "2").value == 127
    with pytest.raises(InputError, match="bonsu"):
        users(tmp_path, body, head, kwargs={"bonsu": 100})
    with pytest.raises(ValidationError, match="each row gives it"):
        Reward(function="a.py", kwargs={"extra_info": 1})
    with pytest.raises(ValidationError, match="set that"):
        Reward(kwargs={"bonus": 1})


@pytest.mark.parametrize(
    ("result", "value", "extras"),
    [
        ("-2", -2, {}),
        ("True", 1, {}),
        ("np.float32(0.5)", 0.5, {}),
        ("(0.5, 'why')", 0.5, {}),
        ("[False, {'a': 1}]", 0, {}),
        ("{'score': 3, 'acc': np.True_, 'pred': '7', 'each': [1], 'no': None}", 3, {"acc": 1}),
        ("{'score': 1, 'reward': -5, 'far': np.inf}", 1, {"extra_reward": -5, "far": float("inf")}),
    ],
)
def test_verls_return_forms(tmp_path, result, value, extras):
    assert users(tmp_path, f"return {result}").score(row(), "") == Score(value, extras, "ok", "")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("1 / 0", "error", "ZeroDivision"),
        ("raise SystemExit(0)", "error", "SystemExit"),
        ("return float('nan')", "nan", "nan"),
        ("return {'score': -np.inf}", "nan", "-inf"),
        ("return {'acc': 1}", "error", "{'acc': 1}"),
        ("return '1'", "error", "'1'"),
        ("return ()", "error", "()"),
        ("pass", "error", "None"),
    ],
)
def test_a_failing_reward_names_the_row(tmp_path, body, status, message):
    got = users(tmp_path, body).score(row(), "4")
    assert (got.value, got.extras, got.status) == (0, {}, status)
    assert "line 9" in got.detail and message in got.detail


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
