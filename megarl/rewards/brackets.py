"""Cutting LaTeX at its top level, outside all brackets. Any bracket closes any other: `[0, 1)`."""

import re

_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def group_end(text: str, start: int) -> int | None:
    """The index after the bracket that closes the one at `start`."""
    depth = 0
    for index in range(start, len(text)):
        depth += _DEPTH_CHANGE.get(text[index], 0)
        if depth == 0:
            return index + 1 if index > start else None
    return None


def is_group(text: str) -> bool:
    """Whether the first bracket closes at the very end, unlike that of `(a)(b)`."""
    return group_end(text, 0) == len(text)


def set_contents(text: str) -> str | None:
    r"""What the braces of `\{...\}` hold."""
    if text.startswith(r"\{") and text.endswith(r"\}") and is_group(text[1:]):
        return text[2:-2].strip()
    return None


def _top_level(text: str) -> str:
    """The text with all that its brackets hold blanked out."""
    depth = 0
    kept = []
    for character in text:
        depth += _DEPTH_CHANGE.get(character, 0)
        kept.append(character if depth == 0 else "\0")
    return "".join(kept)


def separators(text: str, pattern: str) -> list[str]:
    return re.findall(pattern, _top_level(text))


def split(text: str, pattern: str) -> list[str]:
    parts = []
    start = 0
    for separator in re.finditer(pattern, _top_level(text)):
        parts.append(text[start : separator.start()].strip())
        start = separator.end()
    return [*parts, text[start:].strip()]


def unwrap(text: str) -> str:
    """The text without brackets that only group it. A tuple keeps its own."""
    text = text.strip()
    while is_group(text):
        ends = text[0] + text[-1]
        is_tuple = len(split(text[1:-1], "[,;]")) > 1
        if ends != "{}" and (ends != "()" or is_tuple):
            break
        text = text[1:-1].strip()
    return text
