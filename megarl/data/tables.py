"""The records of a CSV or TSV file, and the lines in it that only look like rows."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megarl.data.cells import Cells
from megarl.data.doubts import Doubts
from megarl.data.fields import Keys, answer_fields, no_prompt, prompt_fields
from megarl.data.files import MAX_ROW_BYTES, Records, open_text
from megarl.errors import InputError

_TITLE_LINES = 10  # how far down the header may stand
_SENTENCE_ENDS = (".", "?", "!", "。", "\uff1f")
_NUMBER = re.compile(r"[-+$€]?\d[\d.,\s]*%?")
_TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|average|mean|count|summe|gesamt(?:summe|ergebnis)?|"
    r"totale|totaal|somme|suma|итого|合计|总计|合計)(?: \(.*\))?\s*:?",
    re.IGNORECASE,
)


class _Line(NamedTuple):
    """One row's cells and its text as written, which quotes may spread over several lines."""

    place: str
    cells: list[str]
    text: str


class _Header(NamedTuple):
    """A table's headings, how its cells are separated, and the prompt's column."""

    names: list[str]
    separator: str
    is_spaced: bool  # whether a space follows each separator
    prompt: int


def table_records(path: Path, keys: Keys, doubts: Doubts) -> Records:
    """Cells stay text, so `025` and `1,000` reach the reward as they were written."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path) as file:
        head = list(itertools.islice(file, _TITLE_LINES))
        if not "".join(head).strip():
            return
        above, header = _find_header(path, head, keys)
        lines = _lines(path, itertools.chain(head[above:], file), above + 1, header)
        answers = answer_fields(header.names, keys)
        cells = Cells(header.separator, doubts)
        only_words = True
        for line in lines:
            is_header = line.cells[: len(header.names)] == header.names
            if is_header or not "".join(line.cells).strip():
                continue
            _check_width(line, header, doubts)
            _check_stray_quote(line, header, doubts)
            _check_split_text(line, header, doubts)
            _check_total(line, header, only_words, doubts)
            only_words = only_words and _prompt(line, header).isalpha()
            record: dict[str, Any] = dict.fromkeys(header.names)
            for name, cell in zip(header.names, line.cells, strict=False):
                if cell:
                    cells.check_structure(name, cell, line.place)
                    record[name] = cells.answer(cell, line.place) if name in answers else cell
            yield line.place, record
        cells.finish()


def _find_header(path: Path, head: list[str], keys: Keys) -> tuple[int, _Header]:
    """The first line that has a prompt column, with the separator that gives it most columns."""
    separators = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for above in range(len(head)):
        candidates = [_as_header(head[above:], separator, keys) for separator in separators]
        headers = [header for header in candidates if header]
        if not headers:
            continue
        header = max(headers, key=lambda header: len(header.names))
        while not header.names[-1].strip():
            header.names.pop()
        twice = {name for name in header.names if name.strip() and header.names.count(name) > 1}
        if twice:
            raise InputError(f'{path} has two columns "{min(twice)}". Rename one.')
        return above, header
    raise InputError(f"{path}, line 1{no_prompt([head[0].strip()[:200]], keys)}")


def _as_header(lines: list[str], separator: str, keys: Keys) -> _Header | None:
    is_spaced = f"{separator} " in lines[0]
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_spaced}
    prompts = prompt_fields(next(csv.reader(lines[:1], **options)), keys)
    if not prompts:
        return None
    names = next(csv.reader(lines, **options))  # a quoted heading may go on in the next line
    column = names.index(prompts[0]) if prompts[0] in names else 0
    return _Header(names, separator, is_spaced, column)


def _lines(path: Path, source: Iterable[str], number: int, header: _Header) -> Iterator[_Line]:
    """The rows of `source`, whose first line has this `number`."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for text in source:
            taken.append(text)
            yield text

    reader = csv.reader(
        take(), strict=True, delimiter=header.separator, skipinitialspace=header.is_spaced
    )
    try:
        for cells in reader:
            yield _Line(f"line {number}", cells, "".join(taken))
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number} is not CSV: a quote opens a cell and doesn't end it ({error}). "
            'Put a cell with quotes in double quotes, and write each of its own as "".'
        ) from None


def _check_width(line: _Line, header: _Header, doubts: Doubts) -> None:
    width = len(header.names)
    if len(line.cells) == width:
        return
    fact = f"{len(line.cells)} cell(s) under {width} headings"
    # A lone cell is a footer, or text with a line break and no quotes.
    if len(line.cells) == 1 or "".join(line.cells[width:]).strip():
        raise InputError(
            f"{doubts.path}, {line.place} has {fact}. Put double quotes around text with "
            f"{header.separator!r} or a line break, and remove lines that are not rows."
        )
    if len(line.cells) < width:
        doubts.add(
            "short row",
            line.place,
            f'there are {fact}, so "{header.names[-1]}" is taken as empty. If another cell is '
            f"missing, add a {header.separator!r} in its place.",
        )


def _check_stray_quote(line: _Line, header: _Header, doubts: Doubts) -> None:
    """A quote that starts a cell takes in every row up to the next quote that ends one."""
    text = line.text.strip("\n")
    if "\n" not in text or len(header.names) == 1:
        return
    if any('"' in cell for cell in line.cells if "\n" in cell):  # doubled, so a program wrote it
        return
    rows = [part.split(header.separator) for part in text.split("\n") if part.strip()]
    if len(rows) == 1 or any(len(row) != len(line.cells) for row in rows):
        return
    if not all(_could_be_row(row, header) for row in rows):
        return
    message = (
        f'a quote (") opens a cell that takes in {len(rows)} lines, each of which looks like a '
        'row. If the quote is part of the text, put that cell in double quotes and write it as "". '
        "If it is one cell, save the file as JSONL."
    )
    if all(_reads_as_row(row, header) for row in rows[:-1]):
        raise InputError(f"{doubts.path}, {line.place}: {message}")
    if header.separator == "\t" or len(rows) > 2:
        doubts.add("stray quote", line.place, message)


def _could_be_row(cells: list[str], header: _Header) -> bool:
    """In prose a space follows a comma, and in code a tab follows nothing."""
    if header.prompt >= len(cells) or not cells[header.prompt].strip('" '):
        return False
    return header.is_spaced or not any(cell.startswith(" ") for cell in cells[1:])


def _reads_as_row(cells: list[str], header: _Header) -> bool:
    prompt = cells[header.prompt].strip('" ')
    if " " not in prompt:
        return False
    if header.separator == "\t" and any(_NUMBER.fullmatch(cell) for cell in cells):
        return True
    return prompt.endswith(_SENTENCE_ENDS) and not header.is_spaced


def _check_split_text(line: _Line, header: _Header, doubts: Doubts) -> None:
    """A row that lacks a cell has the right width again if a comma cuts its prompt in two."""
    if header.is_spaced or header.separator not in ",;" or len(line.cells) <= header.prompt + 1:
        return
    prompt = line.cells[header.prompt]
    rest = line.cells[header.prompt + 1]
    if not rest.startswith(" ") or not rest.strip() or prompt.endswith(_SENTENCE_ENDS):
        return
    if prompt + header.separator + rest not in line.text:  # quotes say where the cell ends
        return
    message = (
        f"the {header.separator!r} before {rest[:40]!r} ends the prompt, but a space follows it, "
        "as in a sentence. Put double quotes around the whole prompt, and give the row all "
        f"{len(header.names)} cells."
    )
    later = itertools.takewhile(lambda cell: cell.startswith(" "), line.cells[header.prompt + 1 :])
    if any(cell.endswith(_SENTENCE_ENDS) for cell in later):
        raise InputError(f"{doubts.path}, {line.place}: {message}")
    doubts.add("split text", line.place, message)


def _check_total(line: _Line, header: _Header, only_words: bool, doubts: Doubts) -> None:
    """`only_words`: every prompt above is one word, so "count" may well be the next one."""
    label, *others = (cell.strip() for cell in line.cells if cell.strip())
    if not _TOTAL.fullmatch(label):
        return
    formulas = [cell for cell in others if cell.startswith("=")]
    if not all(_NUMBER.fullmatch(cell) or cell in formulas for cell in others):
        return
    message = (
        f'"{label}" looks like a row of totals, not a prompt. Remove the line. If it is a prompt, '
        "save the file as JSONL."
    )
    has_other_prompt = _prompt(line, header) not in ("", label)  # the label may name its topic
    if formulas or not (only_words or has_other_prompt):
        raise InputError(f"{doubts.path}, {line.place}: {message}")
    doubts.add("total", line.place, message)


def _prompt(line: _Line, header: _Header) -> str:
    return line.cells[header.prompt].strip() if header.prompt < len(line.cells) else ""
