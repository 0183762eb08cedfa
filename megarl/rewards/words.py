"""Telling words, whose letters have an order, from products of variables, whose have none."""

import re
import string

from megarl.rewards.notation import TEXT, spelling

_SHORT_WORDS = {"no", "on", "so", "to", "of", "is", "it", "in", "up", "we", "he", "me", "go", "do"}
_LETTERS = re.compile(r"\\[a-zA-Z]+|_\{[^{}]*\}|(`?[^\W\d_]+)")


def is_word(letters: str) -> bool:
    """Whether a run of letters reads as a word: `cat` does, and `abc` and `mgh` do not."""
    lower = letters.lower()
    if not letters.isascii():
        return True
    if len(letters) < 3:
        return lower in _SHORT_WORDS
    if lower in string.ascii_lowercase or (len(set(lower)) > 2 and set(lower) <= set("abcxyz")):
        return False
    return bool(re.search("[aeiou]", lower)) or ("y" in lower and "x" not in lower)


def has_words(text: str) -> bool:
    """Whether the answer is to be compared as text, and not as an expression."""
    if re.fullmatch(r"[A-Z]{3,}", text):  # a polygon, a sequence or a numeral
        return True
    runs = [run for run in _LETTERS.findall(text) if run]
    if any(run.startswith(TEXT) and len(run) > 2 for run in runs):
        return True
    # Inside a formula, a short run is a product even if it can be read aloud.
    shortest = 4 if re.search(r"[\d\\+^/]", text) else 2
    return any(len(run) >= shortest and is_word(run) for run in runs if TEXT not in run)


def is_sequence(text: str) -> bool:
    """Whether it is letters whose order counts, as in `IV` or `hht`. Those of `xy` may swap."""
    if not re.fullmatch("[a-zA-Z]{2,}", text):
        return False
    return text.isupper() or len(set(text)) < len(text)


def same_words(ours: str, theirs: str) -> bool:
    """Equal but for spaces, hyphens and the case of words. A lone letter keeps its case."""
    return _folded(ours) == _folded(theirs)


def _folded(text: str) -> str:
    text = re.sub(r"(?<=[a-zA-Z]{2})-(?=`?[a-zA-Z]{2})|(?<=[a-zA-Z]{2})[.!]+$", " ", text)
    text = re.sub(r"(?<![\\\w])[^\W\d_]{2,}", lambda word: word[0].casefold(), text)
    return spelling(text)
