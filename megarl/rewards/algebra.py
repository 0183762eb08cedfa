"""The comparisons that need sympy. Slow to import, and a call may never return."""

import itertools
import random
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import sympy

from megarl.rewards.expression import UnreadableError, read_expression
from megarl.rewards.regions import Region

# sympy raises these on what it cannot work out, such as an interval with a complex end.
_FAILURES = (UnreadableError, ArithmeticError, NotImplementedError, TypeError, ValueError)


def equal(answer: str, gold: str, tolerance: Fraction = Fraction(0)) -> bool:
    """Whether two expressions are equal. The tolerance is for a rounded decimal."""
    try:
        ours = read_expression(answer)
        theirs = read_expression(gold)
        if _same(ours, theirs):
            return True
        if not tolerance or ours.is_integer or theirs.is_integer:
            return False
        return bool(abs((ours - theirs).evalf(30)) <= sympy.Rational(tolerance))
    except _FAILURES:
        return False


def proportional(answer: Sequence[str], gold: Sequence[str]) -> bool:
    """Whether two ratios with as many terms are equal."""
    try:
        ours = [read_expression(term) for term in answer]
        theirs = [read_expression(term) for term in gold]
        if all(map(_is_zero, ours)) or all(map(_is_zero, theirs)):
            return False
        pairs = itertools.combinations(zip(ours, theirs, strict=True), 2)
        return all(_same(a * d, b * c) for (a, b), (c, d) in pairs)
    except _FAILURES:
        return False


def same_relation(answer: Sequence[str], gold: Sequence[str], sign: str) -> bool:
    """Whether moving terms and scaling turns the two sides of one relation into the other's."""
    if sign in "∈∉":
        return False
    try:
        ours = read_expression(answer[0]) - read_expression(answer[1])
        theirs = read_expression(gold[0]) - read_expression(gold[1])
        if sign == "=":
            ours = sympy.numer(sympy.together(ours))
            theirs = sympy.numer(sympy.together(theirs))
        if not ours.free_symbols or ours.free_symbols != theirs.free_symbols:
            return False
        factor = sympy.simplify(ours / theirs)
        if not (factor.is_number and factor.is_finite):
            return False
        return factor.is_zero is False if sign in "=≠" else bool(factor.is_positive)
    except _FAILURES:
        return False


def same_region(answer: str, gold: str) -> bool | None:
    """Whether two sets of real numbers are equal. None, unless both are, of one variable."""
    try:
        ours = Region(answer)
        theirs = Region(gold)
        if len(ours.variables | theirs.variables) > 1:
            return None
        if len(ours.pieces) != len(theirs.pieces):
            return False
        return all(any(_same_piece(a, b) for b in theirs.pieces) for a in ours.pieces)
    except _FAILURES:
        return None


def _same_piece(ours: Any, theirs: Any) -> bool:
    intervals = [piece for piece in (ours, theirs) if isinstance(piece, sympy.Interval)]
    if len(intervals) < 2:
        return not intervals and _same(ours, theirs)
    if (ours.left_open, ours.right_open) != (theirs.left_open, theirs.right_open):
        return False
    return _same(ours.start, theirs.start) and _same(ours.end, theirs.end)


def _same(ours: Any, theirs: Any) -> bool:
    return ours == theirs or _is_zero(ours - theirs)


def _is_zero(expression: Any) -> bool:
    if expression.is_number:
        return _vanishes(expression)
    # One point refutes most wrong answers, and much sooner than simplifying does.
    draw = random.Random(0)
    symbols = sorted(expression.free_symbols, key=str)
    point = {symbol: sympy.Rational(draw.randint(1010, 2999), 1009) for symbol in symbols}
    sample = expression.subs(point)
    if sample.is_number and sample.is_finite and not _vanishes(sample):
        return False
    return bool(sympy.expand(expression) == 0 or sympy.simplify(expression) == 0)


def _vanishes(number: Any) -> bool:
    """Whether a constant is zero. Rounding error shrinks with more digits, unlike a tiny value."""
    if number.is_Rational:
        return bool(number == 0)
    coarse = abs(number.evalf(20, maxn=100))
    fine = abs(number.evalf(200, maxn=400))
    if not (coarse.is_Number and fine.is_Number and fine.is_finite):
        return False
    return bool(fine <= coarse / 10**10)


equal(r"\frac{\sqrt{8}}{2} + (x+1)^{2}", r"2^{1/2} + x^{2} + 2x + 1")  # loads what is loaded on use
equal(r"\sin^{2} x", r"1 - \cos^{2} x")
