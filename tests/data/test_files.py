import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.data.fields import Keys
from megarl.data.files import MAX_ROW_BYTES, read_jsonl
from megarl.data.store import read_rows
from megarl.errors import InputError

TEXT = '{"prompt": "É\u2028?", "answer": 4}\n{"prompt": [{"role": "user", "content": "b"}]}\n'
RECORDS = [json.loads(line) for line in TEXT.split("\n")[:2]]
SAVED = {
    "plain.jsonl": TEXT.encode(),
    "windows.jsonl": TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": TEXT.encode("utf-16"),
    "unended.jsonl": TEXT.rstrip().encode(),
    "packed.jsonl.GZ": gzip.compress(TEXT.encode(), mtime=0),
    "packed.jsonl": gzip.compress(TEXT.encode(), mtime=0),
    "unpacked.jsonl.gz": TEXT.encode(),
    "lines.json": TEXT.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode("utf-8-sig")),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_jsonl_as_people_save_it(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [(r.prompt, r.ground_truth) for r in read_rows(tmp_path / name)] == [
        ("É\u2028?", 4),
        ([{"role": "user", "content": "b"}], None),
    ]


def test_verl_parquet(tmp_path):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    record = {"prompt": chat, "data_source": "", "extra_info": {"index": 7}}
    table = pyarrow.Table.from_pylist([record | {"reward_model": {"ground_truth": ["1", "2"]}}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (row,) = read_rows(tmp_path / "a.parquet")
    assert (row.prompt, row.data_source, row.ground_truth) == (chat, "", ["1", "2"])
    assert row.extra_info == {"index": 7}


TABLES = {
    "plain.csv": b'prompt,answer\n"a, ""b""\nc",025\nd,\n',
    "excel.csv": 'Prompt;ANSWER;\r\n"a, ""b""\r\nc";025;\r\n;;\r\nd;;\r\n'.encode("utf-8-sig"),
    "titled.csv": b'sep=;\nMy set\n\nQuestion;Ground Truth\n"a, ""b""\nc";025\n\nd;',
    "typed.csv": b'id, problem, answer\n1, "a, ""b""\nc", 025\n2, d\n',
    "wide.tsv": 'prompt\tanswer\n"a, ""b""\nc"\t025\nd\t\n'.encode("utf-16"),
    "joined.CSV.gz": gzip.compress(b'prompt,answer\n"a, ""b""\nc",025\nprompt,answer\nd,\n'),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    rows = [(row.prompt, row.ground_truth, row.data_source) for row in read_rows(tmp_path / name)]
    assert rows == [('a, "b"\nc', "025", "default"), ("d", None, "default")]


_CELL = st.text('ab ,;\t"\n{\\é', min_size=1).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(_CELL, _CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, pairs, mark):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=mark).writerows([("prompt", "answer"), *pairs])
    assert [(row.prompt, row.ground_truth) for row in read_rows(path)] == pairs


@pytest.mark.parametrize("tail", ['"\\u00e9\\""', "-Infinity", "[1.5e3, null]"])
def test_a_row_across_the_readers_window(tmp_path, tail):
    """The window is 1 MiB, and its edge falls on each character of the second row in turn."""
    second = f'{{"a": {tail}}}'
    for inside in range(len(second) + 2):
        (tmp_path / "a").write_text('{"a": 0}'.ljust(2**20 - inside) + f"\n{second}\n\n{{}}")
        assert list(read_jsonl(tmp_path / "a"))[1:] == [
            (f"{tmp_path / 'a'}, line 2", json.loads(second)),
            (f"{tmp_path / 'a'}, line 4", {}),
        ]


CHAT = [{"role": "user", "content": "u"}]
CASES = '{"inputs": ["1"], "outputs": ["2"]}'


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({"problem": "p", "solution": "s", "answer": "025"}, {}, ("p", "default", "025")),
        ({"problem": "p", "solution": "s", "answer": None}, {}, ("p", "default", None)),
        ({"question": "p", "answer": float("nan")}, {}, ("p", "default", None)),
        ({"prompt": "p", "question": "q", "answer": 4, "gold": "4"}, {}, ("p", "default", 4)),
        ({"messages": CHAT, "ground_truth": 0}, {}, (CHAT, "default", 0)),
        (
            {"prompt": str(CHAT), "reward_model": "{'ground_truth': '7'}"},
            {},
            (CHAT, "default", "7"),
        ),
        ({"prompt": "p", "reward_model.ground_truth": "7"}, {}, ("p", "default", "7")),
        ({"prompt": "p", "query_id": "1", "solutions": ["7"]}, {}, ("p", "areal/math", ["7"])),
        ({"prompt": "p", "task": "stem", "solutions": ["7"]}, {}, ("p", "areal/math", ["7"])),
        ({"prompt": "p", "task": "sums", "solutions": ["7"]}, {}, ("p", "default", ["7"])),
        (
            {"prompt": "p", "solutions": ["x"], "input_output": CASES},
            {},
            ("p", "areal/code", CASES),
        ),
        (
            {"prompt": "p", "test": "def check(f): ...", "entry_point": "g"},
            {},
            ("p", "code", '{"functional": "def check(f): ...\\ncheck(g)\\n"}'),
        ),
        (
            {"prompt": "p", "test_imports": ["import re"], "test_list": ["assert f()"]},
            {},
            ("p", "code", '{"functional": "import re\\nassert f()\\n"}'),
        ),
        (
            {"prompt": "p", "Ask": "q", "answer": 1, "meta": {"is": 2}, "set": "s"},
            {"prompt": "ask", "answer": "meta.is", "source": "set"},
            ("q", "s", 2),
        ),
    ],
)
def test_fields(tmp_path, fields, keys, expected):
    (tmp_path / "a.jsonl").write_text(json.dumps(fields))
    (row,) = read_rows(tmp_path / "a.jsonl", Keys(**keys))
    assert (row.prompt, row.data_source, row.ground_truth) == expected


@pytest.mark.parametrize("role", ["prompt", "answer", "source"])
def test_a_key_that_names_no_field(tmp_path, role):
    (tmp_path / "a.jsonl").write_text(TEXT)
    with pytest.raises(InputError, match=rf'line 1 has no "typo" .*Correct data.{role}_key'):
        read_rows(tmp_path / "a.jsonl", Keys(**{role: "typo"}))


def test_megabytes_of_tests_load_and_the_limits_hold(tmp_path):
    def load(**fields):
        (tmp_path / "a.jsonl").write_text(TEXT + json.dumps({"prompt": "p"} | fields))
        return read_rows(tmp_path / "a.jsonl")[2]

    assert len(load(answer="1" * 5_000_000).ground_truth) == 5_000_000
    with pytest.raises(InputError, match="line 3: the prompt is over 8 MiB"):
        load(prompt="a" * (2**23 + 1))
    for excess in (1, 2**21):  # once it is parsed, and before that
        with pytest.raises(InputError, match="line 3 is over 128 MiB"):
            load(answer="1" * (MAX_ROW_BYTES + excess))
    (tmp_path / "a.jsonl").unlink()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'prompt': 1}", "is not JSON"),
        ("[1]", "is not a JSON object"),
        (json.dumps({"ask": "a"}), 'has no "prompt" (it has ask)'),
        ('{"prompt": "a", "answer": 025}', "is not JSON"),
        ('{"prompt": "\\ud83d"}', "broken Unicode"),
        ('{"question": "a", "problem": "b"}', '"question" or "problem", and they differ'),
        ('{"prompt": "a", "answer": 1, "gold": 2}', "Choose one with data.answer_key"),
        ('{"prompt": "a", "query_id": 1, "task": "art", "solutions": []}', "the task 'art'"),
        ('{"prompt": "a", "test_list": "assert f()"}', "must be lists of Python"),
        ('{"prompt": {"0": "a"}}', 'orient="records"'),
        (json.dumps({"prompt": None}), '"prompt" must be text'),
        (json.dumps({"prompt": [{"role": "User", "content": "a"}]}), "the role 'User' must be"),
        (json.dumps({"prompt": " "}), '"prompt" must be text'),
        (json.dumps({"prompt": [{"role": "user"}]}), '"prompt" must be text'),
        (json.dumps({"prompt": "a", "reward_model": "4"}), '"reward_model" must be an object'),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f"{TEXT}\n{line}\n")
    with pytest.raises(InputError, match=r"a\.jsonl, line 4") as error:
        read_rows(tmp_path / "a.jsonl")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "No such file"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'{"prompt": "\xe9"}', "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(TEXT.encode(), mtime=0)[:30], "can't be read"),
        ("a.parquet", b"PAR1", "can't be read as parquet"),
        ("a.json", b'[{"prompt": "a"},', "ends before its array"),
        ("a.json", b'[{"prompt": "a"}]\n[]', "line 2 follows the array"),
        ("a.json", b'[{"prompt": "a"},\n\n{"prompt": 1}]', "line 3, row 2"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.csv", b"a,1\n", 'line 1 has no "prompt"'),
        ("a.csv", b"prompt,answer,answer\na,1,2", 'two columns "answer"'),
        ("a.csv", b'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4 has 3 cell"),
        ("a.csv", b"prompt,answer\na\nb,1\n", "line 2 has 1 cell"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "line 2 is not CSV"),
    ],
)
def test_a_bad_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)
