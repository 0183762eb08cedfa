"""Final answers: in `\\boxed{}`, or after `####` as in GSM8K."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

_HASHES = re.compile(r"#### *\$?(-?(?:\d[\d,]*(?:\.\d+|/\d+)?|\.\d+))")
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?(/[1-9]\d*)?")


def after_hashes(response: str) -> str | None:
    """The last `#### number` within the final 300 characters. Unlike verl's, 3/4 is not 3."""
    found = _HASHES.findall(response[-300:])
    return found[-1].replace(",", "") if found else None


def boxed(response: str) -> str | None:
    """What the last box holds. A box that never closes is no answer."""
    _, box, rest = response.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()]
    return None


def boxed_or_hashes(response: str) -> str | None:
    return boxed(response) or after_hashes(response)


def matches(answer: str, truth: Any, before_algebra: Any = None) -> bool:
    """Equal numbers, or equal text apart from LaTeX's decoration. A list accepts any item."""
    if isinstance(truth, list):
        return any(matches(answer, item) for item in truth)
    text = f"{Decimal(str(truth)):f}" if isinstance(truth, float) else str(truth)
    return _normal(answer) == _normal(boxed_or_hashes(text) or text)


def _normal(text: str) -> str | Fraction:
    text = re.sub(r"\\(?:left|right)(?![a-z])|\\[!,; ]|\\?[$%]|\^\{?\\circ\}?|\s", "", text)
    text = re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",").removesuffix(".")
    text = re.sub(r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    try:
        return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else text
    except ValueError:  # no digits, or more than Python converts
        return text


@dataclass(frozen=True)
class Rule:
    extract: Callable[[str], str | None]
    wrong: float = 0.0


RULES = {"default": Rule(boxed_or_hashes), "openai/gsm8k": Rule(after_hashes)}
RULES |= dict.fromkeys(["", "deepscaler", "lighteval/MATH", "HuggingFaceH4/MATH-500"], Rule(boxed))


def rule_for(source: str) -> Rule | None:
    return RULES.get(source)
