"""Cuts a shell script into words and operators."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megarl.config.dialects.words import piece_end

_BLANK = re.compile(r"(?:[ \t\xa0]|\\\n|\\\Z)*(?:#.*)?")
_OPERATOR = re.compile(r"\d*(?:<<<|<<-?|[<>]&|>>|[<>])|&>>?|&&|\|[|&]|;;|[;&|()\n]")
_REDIRECTION = re.compile(r"[\d&]?[<>]+[&-]?")


class Token(NamedTuple):
    text: str  # empty at the end of the file
    line: int


def tokenize(text: str) -> Iterator[Token]:
    """The words, as typed, and the operators. Redirections and here-documents are dropped."""
    position = 0
    line = 1
    redirection = ""  # the operator whose target is the next token
    delimiters: list[str] = []  # of the here-documents that start on the next line
    while True:
        start = next(_BLANK.finditer(text, position)).end()
        if start >= len(text):
            break
        line += text.count("\n", position, start)
        position = _token_end(text, start)
        token = text[start:position]
        if redirection:
            if redirection in ("<<", "<<-"):
                delimiters.append(token.strip("'\"\\"))
            redirection = ""
        elif _REDIRECTION.fullmatch(token):
            redirection = token
        else:
            without_continuation = re.sub(r"(?<!\\)(\\\n)+\Z", "", token)
            yield Token(without_continuation, line)
        while token == "\n" and delimiters:
            position = _here_document_end(text, position, delimiters.pop(0))
        line += text.count("\n", start, position)
    yield Token("", line)


def _token_end(text: str, start: int) -> int:
    if text.startswith(("((", "<(", ">("), start):
        return piece_end(text, text.index("(", start))
    operator = _OPERATOR.match(text, start)
    if operator:
        return operator.end()
    end = start
    while end < len(text) and text[end] not in " \t\xa0\n;&|()<>":
        end = piece_end(text, end)
    return end


def _here_document_end(text: str, start: int, delimiter: str) -> int:
    last_line = re.compile(rf"^\t*{re.escape(delimiter)}$|\Z", re.M)
    return next(last_line.finditer(text, start)).end()
