"""The fenced blocks of a response, as models write them.

A Markdown parser finds the blocks. It wants each fence on a line of its own, and models often run
one into their prose or code, so such lines are split first.
"""

import re
import textwrap
from dataclasses import dataclass

from markdown_it import MarkdownIt

# As HTML, a tag such as <answer> would hide the fence on the next line.
_PARSER = MarkdownIt("commonmark").disable(["html_block", "inline"])

_PYTHON = r"(?i:\{?\.?(?:i?python|pypy|py)[\d.]*(?![a-z])|[\w/]+\.py\b)"
_TRIPLE_QUOTED = r'"""(?s:.*?)"""' + r"|'''(?s:.*?)'''"
_STRING_OR_FENCE = re.compile(rf"{_TRIPLE_QUOTED}|(?P<fence>`{{3,}})")
_LABEL = re.compile(rf"[ \t]*(?:{_PYTHON}.*|[\w+#-]*)\s*")
_ONE_LINE_BLOCK = re.compile(rf"(?m)(?<!`)(```{_PYTHON}) +([^`\n]+)```(?=(?:</\w+>)?[ \t]*$)")


@dataclass(frozen=True)
class Block:
    """One fenced block. Its label is what follows the opening fence."""

    label: str
    text: str

    @property
    def is_labelled_python(self) -> bool:
        return bool(re.match(_PYTHON, self.label))


def find_blocks(response: str) -> list[Block]:
    """The blocks in order. One that is never closed runs to the end."""
    text = _ONE_LINE_BLOCK.sub(r"\1\n\2\n```", response.replace("\r\n", "\n"))
    text = _STRING_OR_FENCE.sub(_on_its_own_line, text)
    fences = [token for token in _PARSER.parse(text) if token.type == "fence"]
    return [Block(fence.info.strip(), _dedent(fence.content)) for fence in fences]


def _on_its_own_line(match: re.Match[str]) -> str:
    fence = match["fence"]
    if not fence:
        return match[0]
    before, after = _rest_of_line(match)
    if "```" in before or "```" in after:  # inline code
        return fence
    starts_line = not before.strip(" \t>")
    is_label = _LABEL.fullmatch(after)
    ends_code = re.search(r"[\w)\]}]\Z", before) and after.startswith((" ", "**"))
    if not (starts_line or is_label or ends_code or after.startswith("</")):
        return fence  # in a string, or mentioned in a sentence
    quote_marks = re.match(r"(?: ?> ?)*", before)
    new_line = f"\n{quote_marks[0] if quote_marks else ''}"
    return new_line + fence + ("" if is_label else new_line)


def _rest_of_line(match: re.Match[str]) -> tuple[str, str]:
    text = match.string
    start = text.rfind("\n", 0, match.start()) + 1
    end = text.find("\n", match.end())
    return text[start : match.start()], text[match.end() : end if end >= 0 else None]


def _dedent(code: str) -> str:
    """Dedents only indented code, since `textwrap` also empties a string's blank lines."""
    is_indented = code.lstrip("\n").startswith((" ", "\t"))
    return (textwrap.dedent(code) if is_indented else code).rstrip()
