import json

import pytest

from tests.support.processes import megarl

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
