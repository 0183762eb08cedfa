"""Reading a set of real numbers, from intervals or from solved inequalities."""

import re
from typing import Any

import sympy

from megarl.rewards.brackets import is_group, separators, set_contents, split, unwrap
from megarl.rewards.expression import UnreadableError, read_expression
from megarl.rewards.notation import spelling

_REALS = sympy.Interval(-sympy.oo, sympy.oo)
_RELATION = "[=<>≤≥≠]"
_VARIABLE = re.compile(r"(?!e$|\\pi|\\infty)(?:`?[a-zA-Z]|\\[a-z]+)(?:_\{\w+\})?(?:\([a-z]\))?")


class Region:
    """The numbers that a text in normal form describes, and the variable that it names, if any.

    An inequality is never solved here, so restating the problem earns nothing.
    """

    def __init__(self, text: str) -> None:
        self.variables: set[str] = set()
        numbers = self._read(text)
        if len(self.variables) > 1 or numbers.is_empty:
            raise UnreadableError(text)
        self.pieces: list[Any] = []  # intervals and single numbers
        for piece in numbers.args if isinstance(numbers, sympy.Union) else [numbers]:
            if not isinstance(piece, sympy.Interval | sympy.FiniteSet):
                raise UnreadableError(text)
            self.pieces += piece.args if isinstance(piece, sympy.FiniteSet) else [piece]

    def _read(self, text: str) -> Any:
        text = unwrap(text)
        if separators(text, "∨"):
            return sympy.Union(*map(self._read, split(text, "∨")))
        if separators(text, "[∧,]"):
            return self._read_list(text)
        sides = split(text, "[∈∉]")
        if len(sides) == 2:
            self._name(sides[0])
            numbers = self._read(sides[1])
            return numbers if separators(text, "∈") else _REALS - numbers
        if separators(text, _RELATION):
            return self._read_relation(text)
        if separators(text, "∪"):
            return sympy.Union(*map(self._read, split(text, "∪")))
        if separators(text, "∩"):
            return sympy.Intersection(*map(self._read, split(text, "∩")))
        sides = split(text, r"∖|(?<=[])ℝ ])-")
        if len(sides) == 2:
            return self._read(sides[0]) - self._read(sides[1])
        contents = set_contents(text)
        return _interval(text) if contents is None else self._read_set(contents)

    def _read_list(self, text: str) -> Any:
        """Conditions hold together, and intervals add up. So do `x<1, x>2`, which can't hold."""
        parts = split(text, "[∧,]")
        sets = [self._read(part) for part in parts]
        common = sympy.Intersection(*sets)
        are_conditions = all(re.search("[=<>≤≥≠∈∉]", part) for part in parts)
        if are_conditions and (separators(text, "∧") or not common.is_empty):
            return common
        return sympy.Union(*sets)

    def _read_set(self, contents: str) -> Any:
        sides = split(contents, "[|:]")
        if len(sides) != 2:
            return _points(contents)
        if "∈" in sides[0]:
            return sympy.Intersection(*map(self._read, sides))
        self._name(sides[0])
        return self._read(sides[1])

    def _read_relation(self, text: str) -> Any:
        terms = split(text, _RELATION)
        signs = "".join(separators(text, _RELATION))
        if signs in ("=", "≠"):
            self._name(terms[0])
            return _points(terms[1]) if signs == "=" else _REALS - _points(terms[1])
        if set(signs) <= set(">≥"):
            terms.reverse()
            signs = signs[::-1].replace(">", "<").replace("≥", "≤")
        if len(signs) == 1:
            is_variable = [_VARIABLE.fullmatch(term) is not None for term in terms]
            if all(is_variable):  # as in x>a
                is_variable = [term == "x" for term in terms]
            if is_variable[0]:
                terms.insert(0, r"-\infty")
                signs = "<" + signs
            else:
                terms.append(r"\infty")
                signs += "<"
        if not re.fullmatch("[<≤]{2}", signs):
            raise UnreadableError(text)
        self._name(terms[1])
        return _between(terms[0], terms[2], signs[0] == "<", signs[1] == "<")

    def _name(self, variable: str) -> None:
        if not _VARIABLE.fullmatch(variable):
            raise UnreadableError(variable)
        self.variables.add(spelling(variable))


def _points(text: str) -> Any:
    if text.count("±") > 1:
        raise UnreadableError(text)
    items = [item.replace("±", sign) for item in split(text, ",") for sign in "+-"]
    return sympy.FiniteSet(*map(read_expression, items))


def _interval(text: str) -> Any:
    if text == "ℝ":
        return _REALS
    ends = split(text[1:-1], "[,;]")
    if not is_group(text) or len(ends) != 2:
        raise UnreadableError(text)
    return _between(ends[0], ends[1], text[0] == "(", text[-1] == ")")


def _between(low: str, high: str, left_open: bool, right_open: bool) -> Any:
    interval = sympy.Interval(read_expression(low), read_expression(high), left_open, right_open)
    if interval.is_empty:  # a point's coordinates, or a mistake
        raise UnreadableError(f"{low}, {high}")
    return interval
