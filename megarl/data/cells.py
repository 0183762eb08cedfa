"""A table's cells that have a second reading: lists, decimal commas, and a spreadsheet's work."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from megarl.data.doubts import Doubts
from megarl.data.escapes import STRING, check_backslashes, check_unicode
from megarl.errors import InputError

_BARE_LIST = "list without quotes"
_NUMBER = r"[-+]?\d+(?:\.\d*)?"
# numpy, and so pandas after reading parquet, leaves out the commas.
_QUOTED_ITEMS = re.compile(rf"\[\s*+(?:{STRING}\s*+,?\s*+)++\]", re.DOTALL)
_BARE_ITEMS = re.compile(rf"\[\s*+(?:(?>{_NUMBER}|{STRING})\s*+,?\s*+)++\]")
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_UNIT = r"(?:\s?(?:[%€°]|[^\W\d]{1,4}))?"
_COMMA_NUMBER = re.compile(rf"[-+\u2212$€]?\d+(?:[.\s]\d{{3}})*,\d+(?:[eE][-+]?\d+)?{_UNIT}")
_THOUSANDS = re.compile(rf"[-+\u2212$€]?[1-9]\d{{0,2}},\d{{3}}{_UNIT}")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
# A fraction made into a date, a long number rounded, and accountants' negative numbers.
_REWRITTEN = re.compile(
    rf"\d\d?(?:-|\. ){_MONTH}|{_MONTH}-\d\d|\d(?:\.\d+)?E\+[1-9]\d|[\d.]+-|\([\d.]+\)"
)
_PLACEHOLDER = re.compile(r"#?N/A|n/a|NA|NULL|NaN|nan|#(?:NAME\?|(?:VALUE|REF|NUM|DIV/0)!)")


class Cells:
    """Reads one table's answers, and checks the cells that hold JSON or Python."""

    def __init__(self, separator: str, doubts: Doubts) -> None:
        self._separator = separator
        self._doubts = doubts
        self._has_quoted_lists = False

    def check_structure(self, name: str, cell: str, place: str) -> None:
        """A chat or an object in a cell has the escapes of a JSON file."""
        if "\\" not in cell or not _STRUCTURE.match(cell):
            return
        check_backslashes(cell, place, self._doubts)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = json.loads(cell) if _is_json(cell) else ast.literal_eval(cell.strip())
            check_unicode(cell, {name: value}, f"{self._doubts.path}, {place}")

    def answer(self, cell: str, place: str) -> str | list[str]:
        """The cell as it is, but a list where it holds one in Python's spelling."""
        text = cell.strip()
        if text.startswith("["):
            return self._list(cell, place)
        if _COMMA_NUMBER.fullmatch(text):
            self._check_comma(text, place)
        elif self._separator == ";" and _THOUSANDS_POINTS.fullmatch(text):
            self._doubts.add(
                "thousands point",
                place,
                f"the answer {text} may have a point between thousands, but is read with a "
                f"decimal point. Write {text.replace('.', '')}, or add a 0 to the decimals.",
            )
        elif _REWRITTEN.fullmatch(text):
            self._doubts.add(
                "rewritten",
                place,
                f"the answer {text} looks rewritten by a spreadsheet, and is compared as it "
                "stands. Format the column as text, and type the answer again.",
            )
        elif _PLACEHOLDER.fullmatch(text):
            self._doubts.add(
                "placeholder",
                place,
                f"the answer {text} is compared as text. If it means no answer, empty the cell.",
            )
        return cell

    def finish(self) -> None:
        """Among lists in quotes, one without them is hardly meant as text."""
        if self._has_quoted_lists and self._doubts.counts[_BARE_LIST]:
            raise self._doubts.refusal(_BARE_LIST)

    def _check_comma(self, text: str, place: str) -> None:
        message = (
            f"the answer {text} may have a decimal comma. Write a decimal point and no thousands "
            f"separator, as in {text.replace('.', '').replace(',', '.')} or "
            f"{text.replace(',', '')}; for two values, put a space after the comma."
        )
        if self._separator == ";":  # spreadsheets choose it where the comma is the decimal mark
            raise InputError(f"{self._doubts.path}, {place}: {message}")
        if not _THOUSANDS.fullmatch(text):
            self._doubts.add("decimal comma", place, message)

    def _list(self, cell: str, place: str) -> str | list[str]:
        text = cell.strip()
        if _QUOTED_ITEMS.fullmatch(text):
            self._has_quoted_lists = True
            check_backslashes(text, place, self._doubts)
            items = self._items(text, place)
            # A reward gets JSON as the text that it is.
            return cell if cell.startswith('["') and _is_json(cell) else items
        if _BARE_ITEMS.fullmatch(text):
            items = [item.strip("'\"") for item in re.findall(f"{_NUMBER}|{STRING}", text)[:3]]
            self._doubts.add(
                _BARE_LIST,
                place,
                f"the answer {text:.60} may be a list of right answers, or one answer such as an "
                f"interval, which is how it is read. For a list, write {items}. For one answer, "
                "write it between $ signs, or save the file as JSONL.",
            )
        return cell

    def _items(self, text: str, place: str) -> list[str]:
        where = f"{self._doubts.path}, {place}"
        try:
            items = [_string(literal) for literal in re.findall(STRING, text, re.DOTALL)]
        except (SyntaxError, ValueError):
            raise InputError(
                f"{where}: the list {text:.60} has a single backslash or a line break between "
                "quotes. Write `\\\\` for each backslash, and keep each answer on one line."
            ) from None
        check_unicode(text, {"answer": items}, where)
        return items


def _string(literal: str) -> Any:
    if _is_json(literal):
        return json.loads(literal)
    # Python would read LaTeX's \alpha as a bell, and \vec as a vertical tab.
    if re.search(r"(?<!\\)(?:\\\\)*\\[av]", literal):
        raise ValueError("a single backslash")
    with warnings.catch_warnings(action="error"):  # an unknown escape, as in \sqrt
        return ast.literal_eval(literal)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
