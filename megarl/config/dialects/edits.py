"""The shell's edits of a variable's text, as in `${path##*/}` or `${name,,}`."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase


def edited(text: str, edit: str, expand: Callable[[str], str | None]) -> str | None:
    """`text` after the edit that follows the variable's name. None if that is not known."""
    if edit in (",,", "^^"):
        return text.lower() if edit == ",," else text.upper()
    part = re.fullmatch(r":(\d+)(?::(\d+))?", edit)
    if part:
        return text[int(part[1]) :][: int(part[2] or len(text))]
    trim = re.fullmatch(r"(##?|%%?)(.*)", edit, re.S)
    if trim:
        pattern = expand(trim[2])
        return None if pattern is None else _trimmed(text, trim[1], pattern)
    swap = re.fullmatch(r"(//?)((?:\\.|[^/\\*?[#%])+)(?:/(.*))?", edit, re.S)
    if swap:
        old = expand(swap[2])
        new = expand(swap[3] or "")
        if old and new is not None:
            return text.replace(old, new, -1 if swap[1] == "//" else 1)
    return None


def _trimmed(text: str, sign: str, pattern: str) -> str:
    """`#` takes the pattern off the start and `%` off the end. Doubled, they take the most."""
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(sign) == 2 else lengths:
        if sign[0] == "#" and fnmatchcase(text[:length], pattern):
            return text[length:]
        if sign[0] == "%" and fnmatchcase(text[len(text) - length :], pattern):
            return text[: len(text) - length]
    return text
