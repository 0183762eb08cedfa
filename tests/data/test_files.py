import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from megarl.data.files import read_rows
from megarl.errors import InputError

TEXT = '{"prompt": "É\u2028?", "answer": 4}\n{"prompt": [{"role": "user", "content": "b"}]}\n'
SAVED = {
    "plain.jsonl": TEXT.encode(),
    "windows.jsonl": TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": TEXT.encode("utf-16"),
    "unended.jsonl": TEXT.rstrip().encode(),
    "packed.jsonl.GZ": gzip.compress(TEXT.encode()),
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


@pytest.mark.parametrize(("name", "count"), [("dsr_sub", 1209), ("pi1_r128", 128), ("aime24", 30)])
def test_users_parquet_files(shared_data, name, count):
    rows = read_rows(shared_data / f"verl/{name}.parquet")
    assert len(rows) == count
    assert all(row.prompt[-1]["role"] == "user" and row.ground_truth is not None for row in rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'prompt': 1}", "is not JSON"),
        ("[1]", "is not a JSON object"),
        (json.dumps({"question": "a"}), 'has no "prompt" (it has question)'),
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
        ("a.jsonl.gz", gzip.compress(TEXT.encode())[:30], "can't be read"),
        ("a.parquet", b"PAR1", "can't be read as parquet"),
    ],
)
def test_a_bad_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)
