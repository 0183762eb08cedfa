import csv

import pytest

from megarl.cli.data import data
from megarl.data.fields import Keys
from megarl.data.formats import read_records
from megarl.data.store import read_rows
from megarl.errors import InputError


def read(folder, text):
    path = folder / ("a.tsv" if "\t" in text.partition("\n")[0] else "a.csv")
    path.write_text(text, "utf-8")
    return read_rows(path)


def answers(*cells, separator=","):
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    return f"prompt{separator}answer\n" + "".join(f"Solve.{separator}{cell}\n" for cell in quoted)


@pytest.mark.parametrize(
    ("cell", "truth"),
    [
        ("['5', '-5']", ["5", "-5"]),
        ("['5' '-5'\n '0']", ["5", "-5", "0"]),
        ("""["it's", 'a, b',]""", ["it's", "a, b"]),
        (r"['\\frac{1}{3}']", [r"\frac{1}{3}"]),
        ('[ "5" ]', ["5"]),
        ('["5", "-5"]', '["5", "-5"]'),
        ("[0, 1)", "[0, 1)"),
        ("$[0, 1]$", "$[0, 1]$"),
        ("12,500", "12,500"),
        ("1,250,000.5", "1,250,000.5"),
        ("2, 7", "2, 7"),
        (r"\frac{1}{3}", r"\frac{1}{3}"),
    ],
)
def test_an_answer_with_one_reading(tmp_path, cell, truth):
    rows = read(tmp_path, answers(cell))
    assert (rows[0].ground_truth, rows.notes) == (truth, [])


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ('prompt,answer\n"Let a, b be odd.\nIs ab odd?",yes\n', "Let a, b be odd.\nIs ab odd?"),
        ('prompt,answer\n"Take (1,2).\nAdd them.",3\n', "Take (1,2).\nAdd them."),
        ('prompt,answer\n"I have 1,000\nHalve it.",500\n', "I have 1,000\nHalve it."),
        ('prompt\tanswer\n"def f():\n\treturn 1\nf()?"\t1\n', "def f():\n\treturn 1\nf()?"),
        ('prompt\tanswer\nHow long is 24"?\t2\n', 'How long is 24"?'),
        ('prompt\tanswer\n"""Halve 8."\t4\n', '"Halve 8.'),
        ('prompt\n"Two lines.\nOne prompt."\n', "Two lines.\nOne prompt."),
        ('prompt,answer\n"Say it", it is so.\n', "Say it"),
        ("prompt,answer\nHalve 8., 4\n", "Halve 8."),
        ("prompt,answer\nTotal,Gesamt\n", "Total"),
        ("prompt,answer\nTotal of 2 and 3,5\n", "Total of 2 and 3"),
        ("prompt;answer\nHalve 2,5.;1.25\n", "Halve 2,5."),
        ('prompt,answer,"long\nheading"\nHalve 8.,4,\n', "Halve 8."),
    ],
)
def test_a_row_that_only_looks_suspicious(tmp_path, text, prompt):
    rows = read(tmp_path, text)
    assert ([row.prompt for row in rows], rows.notes) == ([prompt], [])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (answers("['1']", "[0, 4]"), 3, "For a list, write ['0', '4']"),
        (answers("[0, 4]", '["1"]'), 2, "interval"),
        (answers(r"['\frac{1}{3}']"), 2, r"\\frac"),
        (answers(r"['\sqrt{3}']"), 2, "single backslash"),
        (answers(r"['\alpha']"), 2, "single backslash"),
        (answers(r"['\ud83d']"), 2, "broken Unicode"),
        (answers(r'{"is": "\ud83d"}'), 2, "broken Unicode"),
        ("prompt,extra_info\nHalve 8.,{'set': '\\ud83d'}\n", 2, "broken Unicode"),
        ('prompt\n"[{""role"": ""user"", ""content"": ""\\boxed{}""}]"\n', 2, r"\\boxed"),
        (answers("4", "0,25", separator=";"), 3, "decimal comma"),
        (answers("2,375", separator=";"), 2, "2.375 or 2375"),
        (answers("-1.234,5 €", separator=";"), 2, "decimal comma"),
        ('prompt\tanswer\n"Halve 8\t4\nHalve 24"\t12\n', 2, 'a quote (")'),
        ('id\tprompt\tanswer\nx\t"Who won?\tAl\n\ny\tSay "\tBo\n', 2, 'a quote (")'),
        ('prompt\tanswer\nHalve 8.\t"4\nA foot?\t12"\n', 2, 'a quote (")'),
        ('prompt,answer\nHalve 2.,1\n"Halve 8.,4\nHalve 24",12\n', 3, 'a quote (")'),
        ('prompt\tanswer\n"Halve 8.\t4\nHalve 6.\t3\n', 2, "a quote opens a cell"),
        ("prompt,answer\nHalve 8.,4\nGrand Total:,4\n\n", 3, "row of totals"),
        ("id;prompt;answer\n1;Halve 8.;4\nSumme;;4,5\n", 3, "row of totals"),
        ("prompt,answer\nSUBTOTAL,=SUM(B1:B1)\nHalve 8.,4\n", 2, "row of totals"),
        ("prompt,answer,topic\nIf x is 2, what is 2x?,4\n", 2, "around the whole prompt"),
        ("prompt,answer,topic,level\nOrder 3, 1, and 2.,123\n", 2, "around the whole prompt"),
    ],
)
def test_a_table_with_two_readings_is_refused(tmp_path, text, line, message):
    with pytest.raises(InputError, match=rf"a\.[ct]sv, line {line}\b") as error:
        read(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (answers("[0, 4]", "[1 2 3]"), "save the file as JSONL. The file has 1 more like it."),
        (answers("0,125"), "decimal comma"),
        (answers("2,5", separator="\t"), "decimal comma"),
        (answers("12.500", separator=";"), "Write 12500"),
        (answers("(40)"), "rewritten by a spreadsheet"),
        (answers("4-Mar"), "rewritten by a spreadsheet"),
        (answers("1.23457E+11"), "rewritten by a spreadsheet"),
        (answers("#N/A"), "empty the cell"),
        ('task,prompt,answer\nmean,"2,4,9",5\n', "row of totals"),
        ("id,prompt,answer,level\nHalve 8.,4,easy\n", "3 cell(s) under 4 headings"),
        ("prompt,answer,level\nAdd 4, 5 and 6,15\n", "around the whole prompt"),
        ('prompt\tanswer\n"cat\tchat\ndog"\tchien\n', 'a quote (")'),
        ('prompt,answer\n"name,age\nAl,30\nWho is 30?",Al\n', 'a quote (")'),
    ],
)
def test_a_doubtful_row_loads_with_a_warning(tmp_path, capsys, text, message):
    rows = read(tmp_path, text)
    data([rows.name])
    warnings = capsys.readouterr().err
    assert f"{rows.name}, line 2: " in warnings
    assert message in warnings


@pytest.mark.parametrize("words", [["plum", "count", "fig"], ["sum", "plum"], ["plum", "Total"]])
def test_a_list_of_words_may_have_the_name_of_a_total(tmp_path, words):
    rows = read(tmp_path, "prompt,answer\n" + "".join(f"{word},{len(word)}\n" for word in words))
    assert [row.prompt for row in rows] == words
    assert "row of totals" in rows.notes[0]


@pytest.mark.parametrize("separator", ",\t")
def test_published_prompts_come_back_from_a_table(tmp_path, shared_data, separator):
    for source in [*shared_data.glob("math/*.gz"), *shared_data.glob("code/*.gz")]:
        pairs = [(row.prompt, str(row.ground_truth)) for row in read_rows(source)]
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([("prompt", "answer"), *pairs])
        records = read_records(tmp_path / "a.csv", Keys())
        assert [tuple(record.values()) for _, record in records] == pairs
