import json

import pytest

from tests.support.processes import ROOT, megarl, python, read_jsonl

CHAT = [{"role": "user", "content": "1234"}]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer\n1\x1b[2J;025\n12;7\n")
    (tmp_path / "b.jsonl").write_text(json.dumps({"prompt": CHAT, "data_source": "mine"}))
    return tmp_path / "a.csv", tmp_path / "b.jsonl"


def test_json(files):
    report = json.loads(megarl("data", *files, "--json", "--rows").stdout)
    assert (report["rows"], report["sources"]) == (3, {"default": 2, "mine": 1})
    lengths = {"min": 2, "p50": 4, "p90": 5, "p99": 5, "max": 5}
    assert report["lengths"] == {"unit": "characters", "measured": 3} | lengths
    assert report["prompts"][1:] == [
        {"text": "12", "data_source": "default", "ground_truth": "7"},
        {"messages": CHAT, "data_source": "mine", "ground_truth": None},
    ]


def test_text_stays_text(files):
    done = megarl("data", *files, "--rows")
    assert "a.csv, line 2:\n1\\x1b[2J\n" in done.stdout and "\x1b" not in done.stdout
    assert "1 prompt(s) have no answer" in done.stderr


def test_a_source_without_a_reward_is_pointed_out(files):
    files[0].write_text("prompt,answer,data_source\na,1,poems\n")
    assert "line 2: no built-in reward" in megarl("data", files[0]).stderr


def test_a_model_gives_tokens_and_its_template(files, smollm2):
    from transformers import AutoTokenizer

    plain = AutoTokenizer.from_pretrained(smollm2)
    text = plain.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    report = json.loads(megarl("data", files[1], "--json", "--model", smollm2).stdout)
    assert (report["rendered"], report["lengths"]["max"]) == (text, len(plain.encode(text)))
    assert "prompts" not in report


def test_bad_input(files):
    done = megarl("data", files[0], "--json", "--answer-key", "gold", status=2)
    assert not done.stdout and 'a.csv, line 2 has no "gold"' in done.stderr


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
