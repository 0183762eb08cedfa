import json

import pytest

from tests.support.processes import python

NOISY = """
import os
print("importing")

def compute_score(solution_str, **rest):
    os.write(1, b"scoring\\n")
    return {"score": 1 / int(solution_str), "far": float("inf")}
"""


def run(folder, rows, *arguments, status=0):
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    done = python("-m", "megarl", "score", "rows.jsonl", *arguments, cwd=folder)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def test_scores_come_in_input_order_with_a_summary(tmp_path):
    program = "<think></think><answer>```python\nprint(input()[::-1])\n```</answer>"
    cases = [
        ("lighteval/MATH", r"\boxed{9^{9^{9^9}}}", "4", 0, "timeout"),
        ("openai/gsm8k", "#### 4", 4, 1, "ok"),
        ("math_dapo", "Answer: 5", "4", -1, "ok"),
        ("openai/gsm8k", "#### 5", 4, 0, "ok"),
        ("code", program, json.dumps({"inputs": ["ab"], "outputs": ["ba"]}), 1.1, "ok"),
    ]
    rows = [{"data_source": s, "response": r, "ground_truth": t} for s, r, t, *_ in cases]
    lines, summary = run(tmp_path, rows, "reward.workers=2")
    assert lines == [{"score": score, "status": status} for *_, score, status in cases]
    assert "openai/gsm8k: responses 2  score 0.500  acc 0.500  format 1.000" in summary
    assert "1 timeout among 5" in summary


def test_a_users_prints_stay_out_of_the_scores_and_failures_set_the_status(tmp_path):
    (tmp_path / "mine.py").write_text(NOISY)
    rows = [{"response": "4"}, {"response": "0"}]
    lines, errors = run(tmp_path, rows, "reward.function=mine.py", "--details", status=1)
    assert lines[0] == {"score": 0.25, "status": "ok", "extras": {"far": None}, "detail": ""}
    assert lines[1]["status"] == "error" and "line 2" in lines[1]["detail"]
    assert "far was NaN or infinite for 1 response" in errors
    assert all(word in errors for word in ("importing", "scoring", "1 of 2", "ZeroDivisionError"))


def test_a_source_keeps_its_name_under_a_chosen_reward_which_reads_the_opening(tmp_path):
    row = {"data_source": "lab/set.v2", "response": r"So \boxed{6}", "ground_truth": 6}
    rows = [row, row | {"opening": "<think>"}, row | {"opening": None}]
    lines, summary = run(tmp_path, rows, "reward.sources.lab/set.v2=builtin:math")
    assert [line["score"] for line in lines] == [1, 0, 1]
    assert "lab/set.v2: responses 3" in summary


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"data_source": "gsm", "response": "", "ground_truth": 1}], [], "line 1: no built-in"),
        ([{"ground_truth": 1}], [], 'line 1: "response" must be text'),
        ([{"response": "", "opening": True}], [], 'line 1: "opening" must be text'),
        ([], [], "has no rows"),
        ([], ["reward.worker=2"], "Did you mean reward.workers?"),
        ([], ["reward.scale=2"], "no bearing"),
    ],
)
def test_bad_input_is_refused_before_any_score(tmp_path, rows, arguments, message):
    lines, errors = run(tmp_path, rows, *arguments, status=2)
    assert lines == [] and message in errors and "Traceback" not in errors


def test_lists_hold_the_lines_of_a_group_or_of_a_prompt(tmp_path):
    (tmp_path / "mine.py").write_text(
        "async def compute_score(completions, bonus, **columns):\n"
        "    return [b and 10 * len(completions) + b for b in bonus]\n"
    )
    rows = [{"group": 0}, {"prompt": "a"}, {}, {"group": 0, "prompt": "a"}, {"prompt": "a"}, {}]
    rows = [row | {"response": "", "bonus": bonus or None} for bonus, row in enumerate(rows)]
    lines, summary = run(tmp_path, rows, "reward.function=mine.py")
    assert lines[0] == {"score": None, "status": "ok", "left_out": True}
    assert [line["score"] for line in lines[1:]] == [21, 12, 23, 24, 15]
    assert "responses 5  score 19.000" in summary and "1 of 6 response(s) are left out" in summary
