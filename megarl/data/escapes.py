r"""Escapes in JSON text that their author didn't mean: LaTeX's `\frac`, and half a character."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megarl.data.doubts import Doubts
from megarl.errors import InputError

STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""  # as JSON or Python writes one
_EATEN = "single backslash"
_ROWS_PER_TOLERATED = 100

# No text has a backspace before a letter, or goes on like this after white space.
_CERTAIN = (
    "b[a-zA-Z]+|frac|forall|flat|fbox|frown|footnote|framebox|"
    "times|theta|tilde|triangle[a-z]*|therefore|"
    "text(?:bf|it|rm|tt|sf|sc|style|color|normal|dollar|degree|su[a-z]+script)|"
    "right[a-z]*|rangle|rceil|rfloor|rbrace|rbrack|r[vV]ert|rho|renewcommand|"
    "nabla|notin|newline|newcommand|noindent|nonumber|nsu[bp]seteq|nrightarrow"
)
# These may also be a line or a column that starts with "e", "eq", "op" and so on.
_POSSIBLE = (
    "text|tfrac|tbinom|tag|tanh?|tau|top?|rm|ne[qg]?|nu|ni|not|nmid|n[lg]eq|nless|nexists|nparallel"
)
_INFIX = (r"\ne", r"\to", r"\top", r"\not")  # these never begin a formula
_COMMAND = re.compile(
    rf"\\(?<!\\\\)(?:\\\\)*(?:(?P<certain>{_CERTAIN})|(?P<possible>{_POSSIBLE}))(?![a-zA-Z])"
)
_STRING = re.compile(STRING, re.DOTALL)
_DOUBLED_COMMAND = re.compile(r"\\\\[a-zA-Z(\[]")
_INLINE_MATH = re.compile(r"(?<!\$)\$(?![\s$])[^$]{1,200}(?<!\s)\$(?![\d$])")
_INDENT = re.compile(r"\\[nt] *$")
_ASSIGNMENT = re.compile(r" *[-+*/]?=|[.,)\[]")
_SENTENCE_END = re.compile(r"[.:?!] +$")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def check_backslashes(text: str, place: str, doubts: Doubts) -> None:
    """Notes each string in `text` in which an escape took the start of a LaTeX command."""
    if not _COMMAND.search(text):
        return
    for string in _STRING.findall(text):
        for command, excerpt in _eaten_commands(string[1:-1]):
            code = ord(json.loads(f'"{command[:2]}"'))
            message = (
                f"{command} in `{excerpt}` has one backslash, so {command[:2]} is read as a "
                f"control character. For LaTeX, write `\\\\` for each backslash, as in \\{command}."
                f" For that character, write \\u{code:04x}."
            )
            doubts.add(_EATEN, place, message)
            break


def refuse_common_backslashes(doubts: Doubts, rows: int) -> None:
    """Published sets have a rare damaged row, which gets a note and doesn't stop the rest."""
    if doubts.counts[_EATEN] * _ROWS_PER_TOLERATED > rows:
        raise doubts.refusal(_EATEN)


def check_unicode(text: str, record: dict[str, Any], where: str) -> None:
    """Refuses a lone surrogate, which no log or tokenizer takes. `record` was read from `text`."""
    if not _SURROGATE_ESCAPE.search(text):
        return
    for name, value in record.items():
        try:
            json.dumps([name, value], ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            half = ord(error.object[error.start])
            raise InputError(
                f"{where} holds broken Unicode: \\u{half:04x} in {json.dumps(name)} is half a "
                "character. Remove that escape, or add its other half."
            ) from None


def _eaten_commands(string: str) -> Iterator[tuple[str, str]]:
    """Each command, with the text around it. `string` is as written, without its quotes."""
    is_escaped_well = bool(_DOUBLED_COMMAND.search(string))
    for match in _COMMAND.finditer(string):
        name = match["certain"] or match["possible"]
        start = match.end() - len(name) - 1
        if match["certain"] or _is_latex(string, start, match.end(), is_escaped_well):
            yield f"\\{name}", string[max(0, start - 20) : match.end() + 20]


def _is_latex(string: str, start: int, end: int, is_escaped_well: bool) -> bool:
    """Whether the short command at `start` stands where LaTeX would, and code or prose wouldn't."""
    command = string[start:end]
    before = string[max(0, start - 200) : start]
    after = string[end : end + 200]
    if after.startswith("{") and not command.startswith("\\n"):
        return True
    if is_escaped_well or _INDENT.search(before):
        return False
    formulas = _INLINE_MATH.finditer(before + command + after)
    if any(formula.start() < len(before) < formula.end() for formula in formulas):
        return True
    if _ASSIGNMENT.match(after) or command == "\\ni":  # as in a line "i think so"
        return False
    if command in _INFIX and _SENTENCE_END.search(before):
        return False
    if not before or (command == "\\neq" and re.match(r" ?[-\d]| \w\b", after)):
        return True
    # Between spaces, in text of one line: a line of code or prose may end in a space.
    is_one_line = "\\n" not in before + after
    return before.endswith(" ") and (is_one_line or not command.startswith("\\n"))
