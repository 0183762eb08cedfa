import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from megarl.config.load import flatten, validate
from megarl.config.reward import Reward
from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError
from megarl.rewards.response import Response, Task
from megarl.rewards.score import Score
from megarl.rewards.scorer import Scorer, time_limit

TESTS = json.dumps({"inputs": ["ab", "cc"], "outputs": ["ba", "cc"]})
PROGRAM = "\n```python\nprint(input()[::-1])\n```\n"
HALF_RIGHT = "```python\nprint(input())\n```"


def row(truth="4", source="default"):
    return Row("?", source, truth, {"index": 3}, "a.jsonl, line 9")


def limit_of(settings, one):
    [part] = settings.parts_for(one.data_source)
    return time_limit(settings, Task(part.reference, [Response(one, "")]))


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
    limits = [limit_of(Reward(), row(source=source)) for source in ("aime", "code")]
    assert limits == [5, 600]
    assert limit_of(Reward(function="a.py"), row()) == 600
    assert limit_of(Reward(timeout_s=2.0), row()) == 2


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
        ("{'score': 1, 'reward': -5}", 1, {"extra_reward": -5}),
        ("np.array([[0.25]])", 0.25, {}),
        ("{'score': np.ones(1), 'acc': np.array([True]), 'two': np.ones(2)}", 1, {"acc": 1}),
        ("{'score': 1, 'pred': np.array(['7'])}", 1, {}),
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
        ("return np.ones(2)", "error", "array"),
        ("return np.array([np.nan])", "nan", "array"),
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
        ("def score(solution):", "needs solution, which it would not get. Did you mean solution_s"),
        ("def score(text=''):", "names nothing of a row"),
        ("def score(solution_str, /):", "only by position"),
        ("def score(solution_str, promt, **rest):", "Did you mean prompt?"),
        ("def score(messages=None):", "names nothing of a row"),
        ("def score(completions, /):", "only by position"),
        ("def score(data_source, solution_strs):", "Did you mean data_sources?"),
    ],
)
def test_a_bad_function_is_refused_at_the_start(tmp_path, head, message):
    with pytest.raises(InputError) as error:
        users(tmp_path, "pass", head)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("parameters", "names"),
    [
        ("ground_truth, solution_str", {"ground_truth", "solution_str"}),
        ("*, extra_info, prompt=None", {"extra_info"}),
        ("solution_str, **rest", {"data_source", "solution_str", "ground_truth", "extra_info"}),
    ],
)
def test_a_function_gets_the_keywords_that_it_names(tmp_path, parameters, names):
    body = "return {'score': 1} | {k: v is not None for k, v in (locals() | rest).items()}"
    scorer = users(tmp_path, body, f"rest = {{}}\ndef score({parameters}):")
    extras = scorer.score(row(), "4").extras
    assert {name for name, given in extras.items() if given} - {"rest"} == names


def test_an_extra_that_is_not_finite_is_named_and_left_out(tmp_path):
    body = "return {'score': 1, 'acc': np.nan, 'steps': 2, 'reward': np.array([-np.inf])}"
    got = users(tmp_path, body).score(row(), "")
    assert got == Score(1, {"steps": 2}, invalid=("acc", "extra_reward"))


def test_a_tensor_of_one_element_is_a_number(tmp_path):
    body = "import torch; x = torch.ones(1, 1, requires_grad=True); return {'score': x, 'y': -x[0]}"
    assert users(tmp_path, body).score(row(), "") == Score(1, {"y": -1})


@pytest.mark.parametrize(
    ("source", "truth", "opening", "response", "value"),
    [
        ("default", "4", "<think>\n", r"It may be \boxed{4}", 0),
        ("default", "4", "<think>\n", r"Two twos.</think> \boxed{4}", 1),
        ("default", "4", r"The sum is \boxed{", "4}", 1),
        ("add", "4", "<think>", "It may be 4", 0),
        ("parity", "odd", "<think>\n\n</think>\n\n", "odd", 1),
        ("code", TESTS, "<think>\n", f"Easy.</think><answer>{PROGRAM}</answer>", 1.1),
    ],
)
def test_a_built_in_reward_reads_the_opening(source, truth, opening, response, value):
    opened = replace(row(truth, source), opening=opening)
    assert Scorer(Reward()).score(opened, response).value == value


def test_a_users_function_gets_the_response_alone(tmp_path):
    opened = replace(row(), opening="<think>")
    assert users(tmp_path, "return len(solution_str)").score(opened, "abc").value == 3


@pytest.mark.parametrize(
    ("name", "truth", "responses", "values"),
    [
        ("math", "4", ["The answer is 4.", "The answer is 5."], [1, 0]),
        ("math_boxed", "4", [r"\boxed{4}", "Answer: 4"], [1, 0]),
        ("math_hashes", "4", ["#### 4", r"\boxed{4}"], [1, 0]),
        ("math_dapo", "4", ["Answer: 4", "Answer: 5"], [1, -1]),
        ("math_thinking", "4", [r"</think>\boxed{4}", r"\boxed{4}"], [1, 0]),
        ("aime2031", "4", ["Answer: 4", "Answer: 5"], [1, -1]),
        ("code", TESTS, [PROGRAM, HALF_RIGHT], [1, 0]),
        ("code_partial", TESTS, [HALF_RIGHT], [0.5]),
        ("code_r1", TESTS, [PROGRAM], [-1.1]),
    ],
)
def test_a_built_in_reward_is_chosen_by_name(name, truth, responses, values):
    scorer = Scorer(Reward(function=f"builtin:{name}"))
    unknown = row(truth, "lab/set.v2")
    scorer.check([unknown])
    assert [scorer.score(unknown, response).value for response in responses] == values


def test_a_sources_reward_wins_over_the_function_and_the_default(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def size(data_source): return len(data_source)\n"
        "def paid(solution_str, bonus): return bonus"
    )
    overrides = [
        "reward.sources={math: builtin:math, gone: builtin:code}",
        "reward.sources.gone=null",
        f"reward.sources.lab/set.v2={tmp_path}/mine.py:size",
        f"reward.function={tmp_path}/mine.py:paid",
        "reward.kwargs.bonus=7",
        "reward.format_score=0.25",
    ]
    config = validate({"model": {"path": "unused"}}, overrides)
    settings = config.reward
    assert settings.references == [f"{tmp_path}/mine.py:{name}" for name in ("paid", "size")]
    assert list(flatten(config.model_dump())["reward.sources"]) == ["math", "lab/set.v2"]
    rows = [row(source=source) for source in ("math", "lab/set.v2", "aime")]
    scorer = Scorer(settings)
    assert [scorer.score(one, "Answer: 5").value for one in rows] == [0.25, 10, 7]
    assert [limit_of(settings, one) for one in rows] == [5, 600, 600]
    with pytest.raises(InputError, match='has no "answer"'):
        scorer.check([row(None, "math")])
    scorer.check([row(None, "lab/set.v3")])
    [note] = scorer.notes
    assert "'lab/set.v2'" in note and "Did you mean lab/set.v3?" in note


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward.function=builtin:maths", "Did you mean builtin:math?"),
        ("reward.function=math", "math is no reward"),
        ("reward.function=builtin:", "is no reward"),
        ("reward.sources.a.b=builtin:nope", "reward.sources.a.b: builtin:nope is no reward"),
        ("reward.sources=builtin:math", "must be like"),
        ("reward.sources={2024: builtin:math}", "Quote it"),
        ("reward.sources={a: {builtin: math}}", "no space after the colon"),
        ("reward={function: builtin:math, kwargs: {a: 1}}", "your own reward.function"),
    ],
)
def test_a_bad_choice_of_reward_is_refused(override, message):
    with pytest.raises(InputError) as error:
        Scorer(validate({"model": {"path": "unused"}}, [override]).reward)
    assert message in str(error.value)
