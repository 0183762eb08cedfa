"""The math reward: each data source's rule, and whether two answers are the same."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from megarl.rewards import extract


@dataclass(frozen=True)
class Rule:
    extract: Callable[[str], str | None]
    wrong: float = 0.0


_LENIENT, _BOXED = Rule(extract.lenient), Rule(extract.boxed)
_DAPO, _REASONED = Rule(extract.dapo, wrong=-1.0), Rule(extract.boxed_after_thinking)
RULES = {
    "default": _LENIENT,
    "areal/math": _LENIENT,
    "openai/gsm8k": Rule(extract.after_hashes),
    "lighteval/MATH": _BOXED,
    "DigitalLearningGmbH/MATH-lighteval": _BOXED,
    "HuggingFaceH4/MATH-500": _BOXED,
    "math_dapo": _DAPO,
    "math": _DAPO,
    "": Rule(extract.deepscaler),
    "deepscaler": _REASONED,  # its prompts, as they are given to models that do not think
}
_PREFIXES = {"aime": _DAPO, "numina_": _LENIENT, "test-math-": _REASONED, "train-math-": _REASONED}
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?(/[1-9]\d*)?")
_DECORATION = re.compile(
    r"\\(?:left|right|displaystyle)(?![a-z])|\\?[$%]|\^\{\\circ\}|\^\\circ|°|(?<!\\)\\[][()]"
)
_UNIT = re.compile(  # words in \text{} after anything, or bare words after a number
    r"(?:\\(?:text|mathrm|mbox)\s*\{([a-zA-Z ./~]+)\}"
    r"|(?<=[\d$])((?: (?:[a-z]{3,}|[ckm][gm]|ft|in|lb|ml|of|oz|sq))+))(?:\^\{?\d\}?)?$"
)
_NOT_UNITS = {"or", "and", "i", "e", "pi", "a.m.", "p.m."}
_NOT_UNITS |= {"half", "hundred", "thousand", "million", "billion", "squared", "cubed"}


def rule_for(source: str) -> Rule | None:
    by_prefix = (rule for prefix, rule in _PREFIXES.items() if source.startswith(prefix))
    return RULES.get(source) or next(by_prefix, None)


def accepted(truth: Any) -> list[str]:
    """The answers that a ground truth stands for. Raises TypeError if it is no math answer."""
    if isinstance(truth, str) and truth.startswith('["'):  # a list in a column of text
        with contextlib.suppress(ValueError):
            truth = json.loads(truth)
    if isinstance(truth, list):
        return [answer for item in truth for answer in accepted(item)]
    if not isinstance(truth, str | int | float | Decimal):
        raise TypeError(f"{truth!r:.80} is neither text nor a number")
    text = f"{Decimal(f'{truth:.15g}'):f}" if isinstance(truth, float) else str(truth).strip()
    return [extract.boxed(text) or extract.after_hashes(text) or text] if text else []


def matches(answer: str, truth: Any, before_algebra: Callable[[], None] = lambda: None) -> bool:
    """Text and plain numbers are compared here, so most answers never need sympy."""
    golds, bare = accepted(truth), _without_unit(answer)
    verdicts = {gold: _at_a_glance(bare, gold) for gold in map(_without_unit, golds)}
    if any(verdicts.values()) or any(_at_a_glance(answer, gold) for gold in golds):
        return True
    if not (unsettled := [gold for gold, verdict in verdicts.items() if verdict is None]):
        return False
    before_algebra()
    from megarl.rewards import algebra

    return any(algebra.equal(bare, gold) for gold in unsettled)


def _without_unit(text: str) -> str:
    unit = _UNIT.search(text, max(len(text) - 80, 0))
    if not unit or not _NOT_UNITS.isdisjoint((unit[1] or unit[2]).split()):
        return text
    rest = re.sub(r"(?:\\[,; ]|[~ ])+$", "", text[: unit.start()])
    return rest if re.search(r"(?:\d|\\pi|\\circ)[})$]*$", rest) else text


def _at_a_glance(answer: str, gold: str) -> bool | None:
    ours, theirs = _normal(answer), _normal(gold)
    if ours == theirs:
        return ours != ""
    if isinstance(ours, str) or isinstance(theirs, str) or "%" in answer + gold:
        return None
    rounded = 1 not in (ours.denominator, theirs.denominator) and abs(ours - theirs) < 1e-6
    return None if rounded else False  # 0.333333 may stand for 1/3


def _normal(text: str) -> str | Fraction:
    text = _DECORATION.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"(?:\s|(?<!\\)\\[,; ])+", " ", text.replace(r"\!", ""))
    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", text)
    if re.fullmatch(r"[\d ]+, [\d, ]+", text):  # a list, even if it reads as thousands
        return text.replace(" ", "")
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)  # 2 1/2 is not 21/2
    text = re.sub(r"\\[dt]frac", r"\\frac", text).removesuffix(".")
    text = re.sub(r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    try:
        return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else text
    except ValueError:  # no digits, or more than Python converts
        return text
