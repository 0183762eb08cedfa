"""Evaluates the shell's tests on strings and numbers, as far as their values are known."""

import re
from fnmatch import fnmatchcase

from megarl.config.dialects.words import COMPUTED, UNSET, Variables, gap, known_text

Truth = bool | None  # None: only running the script would tell
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def negated(a: Truth) -> Truth:
    return None if a is None else not a


def both(a: Truth, b: Truth) -> Truth:
    if False in (a, b):
        return False
    return None if None in (a, b) else True


def either(a: Truth, b: Truth) -> Truth:
    return negated(both(negated(a), negated(b)))


def holds(words: list[str], variables: Variables, has_patterns: bool) -> Truth:
    """Evaluates the words between `[` and `]`, or with patterns between `[[` and `]]`."""
    for signs, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        for index, word in enumerate(words):
            before = words[:index]
            if word in signs and before and before.count("(") == before.count(")"):
                first = holds(before, variables, has_patterns)
                return combine(first, holds(words[index + 1 :], variables, has_patterns))
    match words:
        case ["!", _, *_]:
            return negated(holds(words[1:], variables, has_patterns))
        case ["(", *inner, ")"]:
            return holds(inner, variables, has_patterns)
        case [subject, "=~", *parts]:  # the tokens end at each bracket and bar
            return _is_found("".join(parts), subject, variables)
    match [known_text(variables.text(word)) for word in words]:
        case [str(text)] | ["-n", str(text)]:
            return bool(text)
        case ["-z", str(text)]:
            return not text
        case ["-v", str(name)] if name.isidentifier():
            value = variables.text(f"${name}")
            return None if known_text(value) is None else value != gap(UNSET, name)
        case [str(left), "=" | "==" | "!=" as sign, str(right)]:
            is_same = matches(left, words[2], variables) if has_patterns else left == right
            return is_same == (sign != "!=")
        case [str(left), str(sign), str(right)] if sign in _COMPARISONS:
            if not has_patterns and "" in (left, right):
                return False  # `[` fails on an empty number, which `[[` takes for 0
            return is_nonzero(f"{left or 0} {_COMPARISONS[sign]} {right or 0}", variables)
    return None


def is_nonzero(expression: str, variables: Variables) -> Truth:
    value = known_text(variables.arithmetic(expression))
    return None if value is None else value != "0"


def matches(text: str, word: str, variables: Variables) -> bool:
    """Whether `text` matches a word's pattern. A word that is all in quotes is plain text."""
    pattern = known_text(variables.text(word)) or ""
    is_plain = re.fullmatch(r""""[^"]*"|'[^']*'""", word)
    return text == pattern if is_plain else fnmatchcase(text, pattern)


def _is_found(expression: str, subject: str, variables: Variables) -> Truth:
    """Whether a regular expression is found in a word. Quotes and classes are not followed."""
    variables["BASH_REMATCH"] = [gap(COMPUTED, "BASH_REMATCH")] * 10
    text = known_text(variables.text(subject))
    if text is None or re.search(r"""['"`]|\[:|\$[\w{(]""", expression):
        return None
    try:
        return bool(re.search(expression, text))
    except re.error:
        return None
