"""The math reward: each data source's rule, and whether two answers are the same."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from typing import Any

from megarl.rewards import extract
from megarl.rewards.compare import Comparison
from megarl.rewards.notation import normalize


@dataclass(frozen=True)
class Rule:
    """Where a data source's responses give their answer, and the score of a wrong one."""

    extract: Callable[[str], str | None]
    wrong: float = 0.0
    thinking_share: float = 0.0  # of the score, which closed thinking before the answer earns


_LENIENT = Rule(extract.lenient)
_BOXED = Rule(extract.boxed_after_thinking)
_DAPO = Rule(extract.dapo, wrong=-1.0)
RULES = {
    "default": _LENIENT,
    "areal/math": _LENIENT,
    "openai/gsm8k": Rule(extract.after_hashes),
    "lighteval/MATH": _BOXED,
    "DigitalLearningGmbH/MATH-lighteval": _BOXED,
    "HuggingFaceH4/MATH-500": _BOXED,
    "hiyouga/geometry3k": Rule(extract.boxed_after_thinking, thinking_share=0.1),
    "math_dapo": _DAPO,
    "math_dapo_reasoning": _DAPO,
    "math": _DAPO,
    "math_last_number": Rule(extract.last_number),
    "": Rule(extract.deepscaler),
    "deepscaler": _BOXED,  # its prompts, as they are given to models that do not think
}
_PREFIXES = {"aime": _DAPO, "numina_": _LENIENT, "test-math-": _BOXED, "train-math-": _BOXED}

# Beyond these, answers are compared as text alone, so that a degenerate one is quick to refuse.
_MOST_CHARACTERS = 1000
_MOST_BRACKETS = 200
_QUOTED_LIST = re.compile(r"\[\s*['\"].*\]", re.DOTALL)
_ESCAPE = re.compile(r"""(\\(?:[\\'"/]|n(?!eq?\b)|u[0-9a-fA-F]{4}))|\\""")
_MISSING_COMMA = re.compile(r"""(?<=\S['"])\s+(?=['"])""")  # NumPy prints ['2' '-2']
_SECOND_READINGS = (
    (re.compile(r"(-?\d+\.\d+)\((\d+)\)"), r"\1\\overline{\2}"),  # 0.1(6) is also a product
    (re.compile(r"(-?[\d.]+)[eE]\+?(-?\d{1,3})"), r"\1\\cdot10^{\2}"),  # 2e-3 is also 2e - 3
)


def rule_for(source: str) -> Rule | None:
    by_prefix = (rule for prefix, rule in _PREFIXES.items() if source.startswith(prefix))
    return RULES.get(source) or next(by_prefix, None)


def accepted(truth: Any) -> list[str]:
    """The answers that a ground truth stands for. Raises TypeError if it is no math answer."""
    if isinstance(truth, str):
        truth = _as_list(truth.strip())
    if isinstance(truth, list):
        return [answer for item in truth for answer in accepted(item)]
    if not isinstance(truth, str | int | float | Decimal):
        raise TypeError(f"{truth!r:.80} is neither text nor a number")
    text = f"{Decimal(f'{truth:.15g}'):f}" if isinstance(truth, float) else str(truth)
    return [extract.boxed(text) or extract.after_hashes(text) or text] if text else []


def matches(answer: str, truth: Any, before_algebra: Callable[[], None] = lambda: None) -> bool:
    """Whether the answer is one that the truth accepts. Text and numbers never need sympy."""
    golds = accepted(truth)
    if not all(map(_is_readable, [answer, *golds])):
        if any(answer.split() == gold.split() for gold in golds):
            return True
        golds = list(filter(_is_readable, golds)) if _is_readable(answer) else []
    comparison = Comparison(before_algebra)
    pairs = (pair for gold in golds for pair in product(_readings(answer), _readings(gold)))
    return any(comparison.same(ours, theirs) for ours, theirs in pairs)


def _as_list(text: str) -> Any:
    """The list that JSON or Python would write as this text, or else the text."""
    if not _QUOTED_LIST.fullmatch(text):
        return text
    # A backslash that was left single belongs to LaTeX: \frac holds no form feed.
    escaped = _ESCAPE.sub(lambda match: match[1] or "\\\\", text)
    escaped = _MISSING_COMMA.sub(", ", escaped)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            parsed = parse(escaped)
            return parsed if isinstance(parsed, list) else text
    return text


def _is_readable(text: str) -> bool:
    return len(text) <= _MOST_CHARACTERS and sum(map(text.count, "([{")) <= _MOST_BRACKETS


def _readings(text: str) -> list[str]:
    """The normal form, and a second one where the notation has two meanings."""
    normal = normalize(text)
    for pattern, template in _SECOND_READINGS:
        ambiguous = pattern.fullmatch(normal)
        if ambiguous:
            return [normal, normalize(ambiguous.expand(template))]
    return [normal]
