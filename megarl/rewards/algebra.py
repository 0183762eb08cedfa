"""Symbolic comparison, by math-verify. Slow to import, and a call may never return."""

import logging
import re
from dataclasses import replace
from typing import Any

import math_verify
import sympy

# Its own time limit is an alarm, which can't stop a call into C and reports a plain "wrong".
# The pool sets the limit instead, and so we hide its warning that there is none.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_LATEX = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# Its units include single letters, which makes 4t equal to 4. The caller removes units instead.
_LATEX = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))
_SPELLINGS = (  # that it would misread
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?<=\d) (?=\d{3}\b)", ""),
    (r"^(-?\d+) +(?=\d)", r"\1,"),  # it would add them
    (r"\\(?:mathrm|text)\{ ?([ie])\}", r" \1"),
    (r"^(-?[\d.]+)[eE]([-+]?\d+)$", r"\1\\times10^{\2}"),
    (r"(?<=\d)i\b", " i"),  # or this i is real, and differs from the one in 1+i
    (r"√(\d+|\w|\([^()]*\))", r"\\sqrt{\1}"),
)


def equal(answer: str, gold: str) -> bool:
    ours, theirs = _parse(answer), _parse(gold)
    if not math_verify.verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    return "%" in answer + gold or not _far_apart(ours[0], theirs[0])


def _parse(latex: str) -> list[Any]:
    for written, meant in _SPELLINGS:
        latex = re.sub(written, meant, latex)
    found: list[Any] = math_verify.parse(
        f"\\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None
    )
    return found


def _far_apart(a: Any, b: Any) -> bool:
    """math-verify's tolerances are absolute, so it takes any two tiny numbers as equal."""
    if not all(isinstance(x, sympy.Expr) and x.is_number for x in (a, b)):
        return False
    a, b = (x.doit().evalf(30, chop=False) for x in (a, b))
    return bool(a.is_finite and b.is_finite and b != 0 and abs(a - b) > 1e-4 * abs(b))


equal(r"\frac{\sqrt{8}}{2} + (x+1)^2", r"2^{1/2} + x^2 + 2x + 2")  # loads what is loaded on use
