"""The tools that turn published data into prompt files."""

import json

import pytest

from tests.support.processes import ROOT, python, read_jsonl


def prepare(tool, tmp_path, records, *options):
    (tmp_path / "raw.json").write_text(json.dumps(records))
    places = [tmp_path / "raw.json", "--out", tmp_path / "out.jsonl"]
    done = python(ROOT / f"tools/prepare_{tool}.py", *places, *options)
    return done, read_jsonl(tmp_path / "out.jsonl") if done.returncode == 0 else None


def test_prepare_gsm8k(tmp_path):
    (raw := tmp_path / "train.jsonl").write_text('{"question": "Q?", "answer": "So.\\n#### 1,200"}')
    tool = ROOT / "tools/prepare_gsm8k.py"
    assert "overwrite" in python(tool, raw, raw, tmp_path).stderr
    python(tool, raw, raw, tmp_path / "out")
    (row,) = read_jsonl(tmp_path / "out/test.jsonl")
    assert (row["prompt"][:3], row["answer"], row["data_source"]) == ("Q? ", "1200", "openai/gsm8k")


@pytest.mark.parametrize(
    ("tool", "fields"),
    [
        ("math", [{"solution": r"Not \boxed{1}: $\boxed{\frac{1}{2}}$."}, {"solution": "Clear."}]),
        ("deepscaler", [{"answer": r"\frac{1}{2}", "solution": ""}, {"answer": ""}]),
    ],
)
def test_prepare_math(tmp_path, tool, fields):
    done, (row,) = prepare(tool, tmp_path, [{"problem": "P?"} | f for f in fields])
    assert row["answer"] == r"\frac{1}{2}" and row["prompt"].endswith(r"\boxed{}.")
    assert "1 prompts; 1 left out with no answer" in done.stdout


def test_prepare_code(tmp_path):
    cases = {"inputs": ["1", "2"], "outputs": ["3", "4"]}
    records = [
        {"prompt": "def f():", "test": "def check(g): ...", "entry_point": "f"},
        {"prompt": "Add one.", "test_list": ["assert up(1) == 2"]},
        {"question": "Add two.", "input_output": json.dumps(cases)},
        {"question": "Add two.", "input_output": json.dumps(cases | {"fn_name": "f"})},
    ]
    done, rows = prepare("code", tmp_path, records, "--cases", 1)
    assert [json.loads(row["answer"]) for row in rows] == [
        {"functional": "def check(g): ...\ncheck(f)\n"},
        {"functional": "assert up(1) == 2\n"},
        {"inputs": ["1"], "outputs": ["3"]},
    ]
    assert "up(1)" in rows[1]["prompt"][1]["content"] and "1 left out" in done.stdout
    assert all("<answer>" in row["prompt"][0]["content"] for row in rows)
    done, _ = prepare("code", tmp_path, [*records, {"prompt": "1 + 1?", "answer": 2}])
    assert done.returncode == 2 and "row 5 has no" in done.stderr
    assert read_jsonl(tmp_path / "out.jsonl") == rows
