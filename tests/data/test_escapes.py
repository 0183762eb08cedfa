import json

import pytest

from megarl.cli.score import score
from megarl.data.fields import Keys
from megarl.data.formats import read_records, read_responses
from megarl.data.store import read_rows
from megarl.errors import InputError

CLEAN = '{"prompt": "Name a prime.", "answer": "7"}\n'
LATEX = [
    r"\frac{3}{4}",
    r"Put it in \boxed{}.",
    r"2\times3",
    r"x\neq 0",
    r"Let a \ne b.",
    r"Find $\nu$.",
    r"5\text{ cm}",
    r"(1\right)",
    r"\theta",
    r"1+\tfrac{1}{2}",
    r"\tan x",
    r"as n \to 0",
    r"\nabla f",
    r"\\sqrt{2} \beta",
    r"a \\\frac{1}{2}",
]
TEXTS = [
    "def f(stack):\n\top = stack.pop()\n\text = op[1]\n\tfrac = 0\n\tan += 1\n\treturn ext",
    "x = 1 \ne = 2 \neq = Eq(x, e)\nu, v = 0, 1\nmid = 3\not = 4",
    "Choose:\nd) 4 \ne) 5",
    "It costs $5.\ne) It costs $6.",
    "\\[\nu = x^2\n\\] and $$\ne^x\n$$",
    "3\na 1\ne 5\ni 2\r\nu 7",
    "word\tcount\na\tan\tthe",
    "\\frac{1}{2} \\times \\boxed{3} C:\\temp\\new",
    "the \x0cfirst page\x0cNext",
    "a whole pair: \N{GRINNING FACE}, and its spelling: \\ud83d",
]


def write(folder, text, name="a.jsonl"):
    path = folder / name
    path.write_text(text, "utf-8")
    return path


@pytest.mark.parametrize("latex", LATEX)
@pytest.mark.parametrize("field", ['"answer": "%s"', '"extra_info": {"hints": ["%s"]}'])
def test_a_single_backslash_is_refused_and_the_fix_works(tmp_path, latex, field):
    row = '{"prompt": "p", ' + field + "}"
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: .*write `\\\\`"):
        read_rows(write(tmp_path, CLEAN + row % latex))
    fixed = read_rows(write(tmp_path, CLEAN + row % latex.replace("\\", "\\\\")))[1]
    assert latex in (fixed.ground_truth, *fixed.extra_info.get("hints", []))


@pytest.mark.parametrize("text", TEXTS)
def test_real_tabs_and_line_breaks_load(tmp_path, text):
    rows = read_rows(write(tmp_path, json.dumps({"prompt": text, "answer": "[1, 2]"})))
    assert (rows[0].prompt, rows[0].ground_truth, rows.notes) == (text, "[1, 2]", [])


def test_a_control_character_can_be_written_by_its_number(tmp_path):
    with pytest.raises(InputError, match=r"write \\u0009"):
        read_rows(write(tmp_path, r'{"prompt": "a\times"}'))
    assert read_rows(write(tmp_path, r'{"prompt": "a\u0009imes"}'))[0].prompt == "a\times"


def test_a_rare_damaged_row_gets_a_note_from_the_cache_too(tmp_path):
    text = CLEAN * 120 + r'{"prompt": "2 \times 3"}'
    for name in ("first.jsonl", "copy.jsonl"):
        (note,) = read_rows(write(tmp_path, text, name)).notes
        assert rf"{name}, line 121: \times" in note


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (r'{"prompt": "p", "answer": "\udc00"}', r'\udc00 in "answer" is half a character'),
        (r'{"prompt": "p", "data_source": "a\uD800"}', r'\ud800 in "data_source"'),
        (r'{"prompt": "p", "extra_info": {"\ud83d": 1}}', r'\ud83d in "extra_info"'),
        (r'{"prompt": "p", "\ud83d": 1}', r'\ud83d in "\ud83d"'),
        (r'{"prompt": "\sqrt{2}"}', r"Write `\\` for each backslash"),
        (r'{"prompt": "\underline{2}"}', r"Write `\\` for each backslash"),
        ('{"prompt": "p", "answer": 1, "answer": 2}', 'gives "answer" two values'),
        ('{"prompt": "p",}', "Remove the comma"),
        ("// the hard ones", "Remove the comment"),
        ("```", "Remove the Markdown fence"),
        ('{"prompt": "p", "answer": None}', "json.dumps"),
        ("{\u201cprompt\u201d: 1}", "curly quotes"),
    ],
)
def test_a_bad_row_gets_its_cause_and_fix(tmp_path, row, message):
    with pytest.raises(InputError, match=r"a\.jsonl, line 2") as error:
        read_rows(write(tmp_path, CLEAN + row))
    assert message in str(error.value)


def test_responses_to_score_are_checked_but_may_end_in_half_a_character(tmp_path):
    with pytest.raises(InputError, match=r"line 1: \\boxed"):
        score(str(write(tmp_path, r'{"response": "\boxed{1}", "ground_truth": "1"}')))
    with pytest.raises(InputError, match="line 1 holds broken Unicode"):
        score(str(write(tmp_path, r'{"response": "1", "data_source": "\ud83d"}')))
    path = write(tmp_path, r'{"response": "1\ud83d"}')
    assert list(read_responses(path, [])) == [("line 1", {"response": "1\ud83d"})]


def test_published_data_raises_no_doubt(shared_data):
    paths = [*shared_data.glob("*/*.gz"), *shared_data.glob("*/*.parquet")]
    assert paths
    for path in paths:
        notes = []
        assert list(read_records(path, Keys(), notes))
        assert notes == []


@pytest.mark.parametrize(
    "text",
    ["Fix the grammar: \ni has two cats", "Traduci. \ne poi?", "\ni think so", "Go on: \top cit"],
)
def test_a_short_word_may_follow_a_break_after_a_sentence(tmp_path, text):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"prompt": text}))
    rows = read_rows(path)
    assert (rows[0].prompt, rows.notes) == (text, [])
