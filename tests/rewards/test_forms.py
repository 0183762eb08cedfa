"""What each form of reward function gets, and how several make one score."""

import json
from dataclasses import replace

import pytest

from megarl.config.load import dump_config, load_config, validate
from megarl.config.reward import Reward
from megarl.data.fields import Keys, parse
from megarl.data.sample import Key
from megarl.errors import InputError
from megarl.locations import anchor_paths
from megarl.rewards.grader import Grader
from megarl.rewards.response import Response
from megarl.rewards.scorer import Scorer

QUESTION = {"role": "user", "content": "2 + 2?"}
REPLY = {"role": "assistant", "content": "four"}
RECORD = {"prompt": [QUESTION], "answer": "4", "level": 3}
ROW = parse(RECORD, Keys(), "a.jsonl, line 9")
RESPONSE = Response(ROW, "four", [7, 8], "stop")
RELEASED = {"data_source": "default", "solution_str": "four", "ground_truth": "4", "extra_info": {}}
FUNCTIONS = """
def length(solution_str):
    return {"score": len(solution_str), "acc": 1}

def rank(completions, **columns):
    texts = [completion[0]["content"] for completion in completions]
    return [None if text == "?" else place for place, text in enumerate(texts)]

async def broken(solution_str):
    return 1 / (solution_str != "!")
"""


class InlinePool:
    """Scores in this process, and hands the newest over first."""

    def __init__(self, scorer):
        self._scorer = scorer
        self._scores = {}

    def submit(self, key, task):
        self._scores[key] = self._scorer.run(task)

    def ready(self, seconds):
        return dict(self._scores.popitem() for _ in range(len(self._scores)))


@pytest.fixture
def grader_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(text, **settings):
        (tmp_path / "mine.py").write_text(text)
        settings = Reward(**{"function": "mine.py:score", **settings})
        scorer = Scorer(settings)
        scorer.check([ROW])
        return Grader(settings, scorer, InlinePool(scorer))

    return make


def score_group(grader, responses):
    for member, response in enumerate(responses):
        grader.submit(Key(0, member), response, len(responses))
    return [score for _, score in sorted(grader.ready().items())]


def saying(*texts):
    return [replace(RESPONSE, text=text) for text in texts]


def arguments(grader_of, parameters, responses, result="1", **settings):
    text = f"""import json
def score({parameters}):
    json.dump(locals(), open("got.json", "w"))
    return {result}
"""
    scores = score_group(grader_of(text, **settings), responses)
    assert [score.status for score in scores] == ["ok"] * len(responses), scores[0].detail
    with open("got.json") as file:
        return json.load(file)


def test_one_response_comes_with_the_context_that_is_named(grader_of):
    got = arguments(grader_of, "prompt, messages, row, finish, response_ids", [RESPONSE])
    assert got == {
        "prompt": [QUESTION],
        "messages": [QUESTION, REPLY],
        "row": RECORD,
        "finish": "stop",
        "response_ids": [7, 8],
    }


def test_a_released_function_gets_nothing_new(grader_of):
    parameters = "row, prompt='mine', completions=None, solution_strs=None, **rest"
    got = arguments(grader_of, parameters, [RESPONSE], kwargs={"row": 5})
    expected = {"row": 5, "prompt": "mine", "completions": None, "solution_strs": None}
    assert got == expected | {"rest": RELEASED}
    got = arguments(grader_of, "completions, **rest", [RESPONSE], kwargs={"completions": 2})
    assert got == {"completions": 2, "rest": RELEASED}


def test_verls_batch_form_gets_lists(grader_of):
    got = arguments(grader_of, "solution_strs, **rest", saying("a", "b"), "[1, {'score': 2}]")
    rest = {"data_sources": ["default"] * 2, "ground_truths": ["4"] * 2, "extra_infos": [{}] * 2}
    assert got == {"solution_strs": ["a", "b"], "rest": rest}


def test_trls_form_gets_columns_and_completions_in_the_prompts_kind(grader_of):
    parameters = "prompts, completions, completion_ids, level, answer=None"
    system = {"role": "system", "content": "Be brief."}
    tool = {"role": "tool", "content": "4"}
    episode = replace(RESPONSE, messages=[system, QUESTION, REPLY, tool, REPLY], prompt_messages=2)
    plain = Response(parse({"prompt": "3 + 3?"}, Keys(), "here"), "six", [9])
    assert arguments(grader_of, parameters, [RESPONSE, episode, plain], "[1] * 3") == {
        "prompts": [[QUESTION], [system, QUESTION], "3 + 3?"],
        "completions": [[REPLY], [REPLY, tool, REPLY], "six"],
        "completion_ids": [[7, 8], [7, 8], [9]],
        "level": [3, 3, None],
        "answer": ["4", "4", None],
    }
    with pytest.raises(InputError, match=r"needs levels.*Did you mean level\?"):
        grader_of("def score(completions, levels, **rest): pass")
    with pytest.raises(InputError, match="into the method get_reward"):
        grader_of("def score(environments, **kwargs): pass")


@pytest.mark.parametrize(
    ("parameter", "result", "statuses"),
    [
        ("completions", "[1]", ["error", "error"]),
        ("completions", "1.0", ["error", "error"]),
        ("completions", "'10'", ["error", "error"]),
        ("completions", "[float('nan'), None]", ["nan", "ok"]),
        ("solution_strs", "[1, None]", ["ok", "error"]),
        ("solution_strs", "__import__('numpy').ones(2)", ["ok", "ok"]),
    ],
)
def test_a_list_needs_a_score_for_each_response(grader_of, parameter, result, statuses):
    grader = grader_of(f"def score({parameter}): return {result}")
    assert [score.status for score in score_group(grader, saying("a", "b"))] == statuses


def test_a_list_holds_one_whole_group_in_the_members_order(grader_of):
    grader = grader_of(FUNCTIONS, function="mine.py:rank")
    for key in [Key(5, 2), Key(-1, 1), Key(5, 0), Key(-1, 2)]:
        grader.submit(key, RESPONSE, 3)
    assert grader.ready() == {}
    grader.submit(Key(5, 1), RESPONSE, 3)
    grader.withdraw(Key(-1, 0), 3)
    values = {key: score.value for key, score in grader.ready().items()}
    assert values == {(5, 0): 0, (5, 1): 1, (5, 2): 2, (-1, 1): 0, (-1, 2): 1}


@pytest.mark.parametrize(("on_failure", "is_lost"), [("auto", False), ("leave_out", True)])
def test_several_functions_add_up_by_weight(grader_of, on_failure, is_lost):
    functions = [
        {"function": "mine.py:rank", "weight": 10},
        "mine.py:length",
        {"function": "mine.py:broken", "weight": -0.5, "name": "fine"},
    ]
    grader = grader_of(FUNCTIONS, function=functions, on_failure=on_failure)
    unranked, whole, failed = score_group(grader, saying("?", "abc", "!"))
    assert [unranked.value, whole.value, failed.value] == [1 - 0.5, 10 + 3 - 0.5, 20 + 1]
    parts = {"rank/score": 1, "length/score": 3, "length/acc": 1, "fine/score": 1}
    assert whole.extras == parts | {"acc": 1}
    assert not unranked.left_out and "rank/score" not in unranked.extras
    assert (failed.status, failed.left_out) == ("error", is_lost)
    assert "ZeroDivision" in failed.detail and "fine/score" not in failed.extras


def test_a_response_is_left_out_when_all_its_functions_abstain(grader_of):
    grader = grader_of(FUNCTIONS, sources={"default": ["mine.py:rank"] * 2}, function=None)
    nothing, second = score_group(grader, saying("?", "a"))
    assert (nothing.status, nothing.left_out) == ("ok", True)
    assert (second.value, second.extras) == (2, {"rank/score": 1, "rank_2/score": 1})


def test_a_built_in_rule_in_a_list_still_checks_rows():
    scorer = Scorer(Reward(function=["builtin:parity", {"function": "builtin:math", "weight": 3}]))
    assert scorer.score(ROW, r"\boxed{4}").value == 3
    with pytest.raises(InputError, match='has no "answer"'):
        scorer.check([replace(ROW, ground_truth=None)])


def test_a_list_survives_the_command_line_and_a_saved_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed = "[builtin:math, {function: a.py:f, weight: 1e-2}]"
    overrides = [f"reward.function={listed}", f"reward.sources.lab/x.v2={listed}"]
    config = anchor_paths(load_config("tiny", overrides))
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    reward = load_config("saved.yaml").reward
    expected = [("builtin:math", 1, "math"), (f"{tmp_path}/a.py:f", 0.01, "f")]
    assert reward.parts_for("lab/x.v2") == reward.parts_for("other") == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward.function=[]", "or a list like"),
        ("reward.function=[{function: a.py, wieght: 2}]", "has the item .*wieght"),
        ("reward.sources.a=[{function: a.py, weight: .nan}]", "reward.sources.a has the item"),
        ("reward.function=[builtin:math, builtin:jugde]", "Did you mean builtin:judge"),
        ("reward.retries=-1", "reward.retries is -1"),
    ],
)
def test_a_bad_list_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        Scorer(validate({"model": {"path": "unused"}}, [override]).reward)
