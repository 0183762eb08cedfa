"""Whether two answers in normal form are the same.

Sets, relations, tuples and ratios are taken apart here, and compared part by part. Text and plain
numbers are settled here too, so most answers never need sympy.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from types import ModuleType

from megarl.rewards.brackets import is_group, separators, set_contents, split, unwrap
from megarl.rewards.notation import TEXT, spelling
from megarl.rewards.units import Quantity, read_quantity
from megarl.rewards.words import has_words, is_sequence, same_words

_RELATION = "[=≈∈<>≤≥≠∉]"
_MIRRORED = str.maketrans("<>≤≥", "><≥≤")
_REGION = re.compile(r"[<>≤≥≠∈∉∪∩∖ℝ]|\\infty")
_NAME = re.compile(  # x, a_{n}, f'(x), \angle ABC, or words
    r"(?!\\pi\b)(?:\\[a-zA-Z]+ ?)?[`a-zA-Z ]*(?:\{\w+\})?(?:_\{[^=]*\})?'*"
    r"(?:\^\{-1\})?(?:\([^()]*\))?"
)
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"([-+]?)(?:\\frac\{(-?\d+)\}\{(-?\d+)\}|(\d+)/(\d+))")
_CLOCK = re.compile(r"(?i)([01]?\d|2[0-4])(?:[:.]([0-5]\d)(?::([0-5]\d))?)?(?:([ap])\.?m\.?)?")
_ROUNDED_PLACES = 6  # from which a decimal stands for the numbers that round to it
_MOST_SIGNS = 4  # of ± in one item


@dataclass(frozen=True)
class _Collection:
    """The items of a set or a list. Any other answer is a list of one."""

    items: list[str]
    is_set: bool = False
    is_either: bool = False  # joined by "or"


class Comparison:
    """Compares an answer with a gold. `before_algebra` is called before sympy is needed."""

    def __init__(self, before_algebra: Callable[[], None]) -> None:
        self._before_algebra = before_algebra

    def same(self, ours: str, theirs: str) -> bool:
        ours = unwrap(ours)
        theirs = unwrap(theirs)
        if not (ours and theirs):
            return False
        if spelling(ours) == spelling(theirs):
            return True
        if _REGION.search(ours + theirs):
            verdict: bool | None = self._algebra().same_region(ours, theirs)
            if verdict is not None:
                return verdict
        our_collection = _collection(ours)
        their_collection = _collection(theirs)
        if our_collection.items != [ours] or their_collection.items != [theirs]:
            return self._same_with_collection(ours, theirs)
        if separators(ours, _RELATION) or separators(theirs, _RELATION):
            return self._same_with_relation(ours, theirs)
        if _rows(ours) or _rows(theirs):
            return self._same_array(ours, theirs)
        if _is_time(ours, theirs):
            return _time(ours) == _time(theirs)
        if separators(ours, ":") or separators(theirs, ":"):
            return self._same_ratio(split(ours, ":"), split(theirs, ":"))
        return self._same_quantity(ours, theirs)

    def _algebra(self) -> ModuleType:
        self._before_algebra()
        from megarl.rewards import algebra

        return algebra

    def _same_in_order(self, ours: Sequence[str], theirs: Sequence[str]) -> bool:
        return len(ours) == len(theirs) and all(map(self.same, ours, theirs))

    def _same_with_collection(self, ours: str, theirs: str) -> bool:
        if _named_group(ours):
            return self.same(_unnamed(ours, theirs), theirs)
        if _named_group(theirs):
            return self.same(ours, _unnamed(theirs, ours))
        first = _collection(ours)
        second = _collection(theirs)
        if _is_ordered(ours, theirs) or _is_ordered(theirs, ours):
            our_items = _coordinates(ours)
            their_items = _coordinates(theirs)
            return self._same_in_order(our_items, their_items)
        if first.is_either != second.is_either and _connective_matters(ours, theirs):
            return False
        if first.is_set or second.is_set or first.is_either or second.is_either:
            return self._same_members(first.items, second.items)
        return self._same_in_any_order(first.items, second.items)

    def _same_item(self, ours: str, theirs: str) -> bool:
        """As an item, a set differs from what it holds."""
        are_alike = (set_contents(ours) is None) == (set_contents(theirs) is None)
        return are_alike and self.same(ours, theirs)

    def _same_members(self, ours: list[str], theirs: list[str]) -> bool:
        """Whether the items are the same, however often each is given."""
        found: set[str] = set()
        for item in dict.fromkeys(ours):
            equals = {other for other in theirs if self._same_item(item, other)}
            if not equals:
                return False
            found |= equals
        return found == set(theirs)

    def _same_in_any_order(self, ours: list[str], theirs: list[str]) -> bool:
        if len(ours) != len(theirs):
            return False
        unmatched = list(theirs)
        for item in ours:
            match = next((other for other in unmatched if self._same_item(item, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_with_relation(self, ours: str, theirs: str) -> bool:
        our_terms, our_signs = self._relation(ours)
        their_terms, their_signs = self._relation(theirs)
        if not (our_signs or their_signs):
            return self.same(our_terms[0], their_terms[0])
        if not their_signs:
            # An answer may restate what was asked, as in m+n=7. A gold like that is an equation.
            restates = re.fullmatch(r"[a-zA-Z+\-/ ]+", our_terms[0]) is not None
            is_named = our_signs in ("=", "∈") and (restates or _is_name(our_terms[0]))
            return is_named and self.same(our_terms[1], their_terms[0])
        if not our_signs:
            is_named = their_signs in ("=", "∈") and _is_name(their_terms[0])
            return is_named and self.same(our_terms[0], their_terms[1])
        readings = [(their_terms, their_signs)]
        if not set(their_signs) & set("∈∉"):
            readings.append((their_terms[::-1], their_signs[::-1].translate(_MIRRORED)))
        for terms, signs in readings:
            if signs != our_signs:
                continue
            if self._same_in_order(our_terms, terms):
                return True
            if len(signs) == 1 and self._algebra().same_relation(our_terms, terms, signs):
                return True
        return False

    def _relation(self, text: str) -> tuple[list[str], str]:
        """The terms and the signs between them, without the steps of a worked equation."""
        terms = split(text, _RELATION)
        signs = "".join(separators(text, _RELATION))
        if signs.endswith("≈") and terms[-2] and not _is_name(terms[-2]):
            terms.pop()  # the exact value counts
            signs = signs[:-1]
        signs = signs.replace("≈", "=")
        if signs == "=" and not terms[0]:
            return terms[1:], ""
        while signs.endswith("=") and self.same(terms[-2], terms[-1]):
            del terms[-2]
            signs = signs[:-1]
        return terms, signs

    def _same_array(self, ours: str, theirs: str) -> bool:
        our_rows = _rows(ours)
        their_rows = _rows(theirs)
        if len(our_rows) != len(their_rows):
            return False
        if len(our_rows) == 2 and _ends(ours) != _ends(theirs):  # may be intervals
            return False
        return all(map(self._same_in_order, our_rows, their_rows))

    def _same_ratio(self, ours: list[str], theirs: list[str]) -> bool:
        if self._same_in_order(ours, theirs):
            return True
        if len(ours) == 1:
            ours = [*ours, "1"]
        if len(theirs) == 1:
            theirs = [*theirs, "1"]
        if len(ours) != len(theirs) or any(map(has_words, ours + theirs)):
            return False
        return bool(self._algebra().proportional(ours, theirs))

    def _same_quantity(self, our_text: str, their_text: str) -> bool:
        ours = read_quantity(our_text)
        theirs = read_quantity(their_text)
        if ours.has_unit and theirs.has_unit and not ours.conflicts_with(theirs):
            return self._same_value(ours.value, theirs.value)
        if not ours.conflicts_with(theirs) and self._same_value(ours.value, theirs.value):
            return True
        for quantity, text, other in ((ours, our_text, theirs), (theirs, their_text, ours)):
            converted = _converted(quantity, text, other)
            if converted and self._same_value(converted, other.value):
                return True
        return False

    def _same_value(self, ours: str, theirs: str) -> bool:
        if spelling(ours) == spelling(theirs):
            return ours != ""
        if _is_option(ours, theirs):
            return ours[-1].lower() == theirs[-1].lower()
        if has_words(ours) or has_words(theirs):
            return same_words(ours, theirs)
        if ours.isalpha() and theirs.isalpha() and (is_sequence(ours) or is_sequence(theirs)):
            return False
        tolerance = max(_rounding(ours), _rounding(theirs))
        our_number = _number(ours)
        their_number = _number(theirs)
        if our_number is None or their_number is None:
            return bool(self._algebra().equal(ours, theirs, tolerance))
        if 1 in (our_number.denominator, their_number.denominator):
            return our_number == their_number
        return abs(our_number - their_number) <= tolerance


def _collection(text: str) -> _Collection:
    contents = set_contents(text)
    if contents == "":
        return _Collection([], is_set=True)
    if contents is not None and separators(contents, "[|:]"):  # a condition, not items
        return _Collection([text])
    alternatives = split(text if contents is None else contents, "[∨;]")
    items = []
    for alternative in alternatives:
        keeps_together = len(alternatives) > 1 and (
            _is_system(alternative) or _REGION.search(alternative) or ";" in text
        )
        for item in [alternative] if keeps_together else split(alternative, "[,∧]"):
            items += _both_signs(item)
    return _Collection(items, contents is not None, bool(separators(text, "∨")))


def _both_signs(item: str) -> list[str]:
    """What an item with ± stands for. Each ± is free, unless a ∓ ties them together."""
    count = item.count("±")
    if "\\{" in item or not 0 < count + item.count("∓") <= _MOST_SIGNS:
        return [item]
    if "∓" in item:
        return [item.translate(str.maketrans("±∓", signs)) for signs in ("+-", "-+")]
    items = []
    for signs in itertools.product("+-", repeat=count):
        signed = item
        for sign in signs:
            signed = signed.replace("±", sign, 1)
        items.append(signed)
    return items


def _is_name(text: str) -> bool:
    if _rows(text):
        return all(_is_name(row[0]) for row in _rows(text))
    is_function = re.match(r"\\(?:sqrt|frac|infty)", text)
    return text != "" and not is_function and _NAME.fullmatch(text) is not None


def _assignments(text: str) -> list[list[str]]:
    sides = [split(item, "=") for item in split(text, "[,∧]")]
    return sides if all(len(pair) == 2 and _is_name(pair[0]) for pair in sides) else []


def _is_system(text: str) -> bool:
    """Whether it gives values to different unknowns. x_1 and x_2 are values of one."""
    return len({name.partition("_")[0] for name, _ in _assignments(text)}) > 1


def _named_group(text: str) -> bool:
    r"""Whether it is like `(x,y)=(1,2)` or `S=\{1,2\}`."""
    sides = split(text, "[=∈]")
    if len(sides) != 2 or not _is_name(sides[0]) or "±" in text:
        return False
    return set_contents(sides[1]) is not None or bool(_rows(sides[1]))


def _unnamed(text: str, other: str) -> str:
    """A named group in the form of the other answer: as a system, or with no name."""
    name, group = split(text, "[=∈]")
    names = _rows(name)
    values = _rows(group)
    if _is_system(other) and len(names) == len(values):
        return ",".join(f"{name[0]}={value[0]}" for name, value in zip(names, values, strict=True))
    return group


def _is_ordered(text: str, other: str) -> bool:
    """Whether the other answer's items must come in this one's order."""
    if set_contents(other) is not None or separators(other, "[∨;]") or "±" in text + other:
        return False
    if _is_system(text):
        return "=" not in other
    is_flat_list = all(not _rows(split(item, "=")[-1]) for item in split(other, "[,∧]"))
    return bool(_rows(text)) and _ends(text) == "()" and is_flat_list


def _coordinates(text: str) -> list[str]:
    if _rows(text):
        return ["&".join(row) for row in _rows(text)] if _ends(text) == "()" else []
    if not _is_system(text):
        return split(text, "[,∧]")
    pairs = _assignments(text)
    names = {name for name, _ in pairs}
    if names <= set("xyz") or names <= set("abcd"):
        pairs.sort()
    return [value for _, value in pairs]


def _connective_matters(ours: str, theirs: str) -> bool:
    """The roots 1 or 2 are the roots 1 and 2. Conditions and options are not like that."""
    for text in (ours, theirs):
        as_list = text.replace("∨", ",")
        items = split(as_list, "[,∧]")
        if _is_system(as_list) and not any(map(_is_system, split(text, "[∨;]"))):
            return True
        if _is_system(text) or any(separators(item, "[<>≤≥≠]") for item in items):
            return True
        if all(re.fullmatch(r"\(?`?[A-Z]\)?|`?[a-zA-Z]{3,}", item) for item in items):
            return True
    return False


def _rows(text: str) -> list[list[str]]:
    """The cells of a matrix. A tuple or an interval is one column, and anything else is empty."""
    body = text.removeprefix(r"\matrix")
    if not is_group(body):
        return []
    if body != text:
        return [split(row, "&") for row in split(body[1:-1], "⏎")]
    items = split(body[1:-1], "[,;]")
    return [[item] for item in items] if len(items) > 1 else []


def _ends(text: str) -> str:
    is_pair = len(_rows(text)) == 2 and not text.startswith(r"\matrix")
    return text[0] + text[-1] if is_pair else "()"


def _time(text: str) -> tuple[int, int, int, bool] | None:
    """The hour, minute and second, and whether the half of the day is known."""
    clock = _CLOCK.fullmatch(spelling(text))
    if not clock or not (clock[4] or ":" in text):
        return None
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    if clock[4] and hour <= 12:
        hour = hour % 12 + (12 if clock[4] in "pP" else 0)
    return hour, minute, second, bool(clock[4]) or hour == 0 or hour > 12


def _is_time(ours: str, theirs: str) -> bool:
    """4:20 and 8:40 are two times. Against 1:5, 4:20 is a ratio, and 4:05 is still a time."""
    if _time(ours) and _time(theirs):
        return True
    return any(_time(text) and re.search(r":0\d|:.*[mM]", text) for text in (ours, theirs))


def _converted(quantity: Quantity, text: str, other: Quantity) -> str | None:
    """Another reading of a quantity, to compare with a value that has no such unit."""
    if quantity.measures == {"degree"} and r"\pi" in other.value and other.measures <= {"radian"}:
        return rf"({quantity.value})\cdot\frac{{\pi}}{{180}}"
    if other.has_unit or not quantity.has_unit:
        return None
    if "percent" in quantity.measures:
        if _DECIMAL.fullmatch(quantity.value):
            sign, digits, exponent = Decimal(quantity.value).as_tuple()
            return f"{Decimal((sign, digits, int(exponent) - 2)):f}"
        return rf"\frac{{{quantity.value}}}{{100}}"
    has_variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", other.value)
    return text if has_variables else None  # the m of 2 m may be a variable after all


def _is_option(ours: str, theirs: str) -> bool:
    """Whether both are letters of a multiple choice, which have no case. Bare ones are names."""
    are_letters = all(re.fullmatch("`?[a-eA-E]", text) for text in (ours, theirs))
    return are_letters and TEXT in ours + theirs


def _number(text: str) -> Fraction | None:
    text = re.sub(r"^([-+]) ", r"\1", text)
    if _DECIMAL.fullmatch(text):
        return Fraction(Decimal(text))
    fraction = _FRACTION.fullmatch(spelling(text))
    if not fraction:
        return None
    top, bottom = (int(part) for part in fraction.groups()[1:] if part)
    if bottom == 0:
        return None
    return Fraction(-top if fraction[1] == "-" else top, bottom)


def _rounding(text: str) -> Fraction:
    """How far a number may be from a long decimal, and still round to it."""
    decimal = re.fullmatch(rf"[-+]?\d*\.(\d{{{_ROUNDED_PLACES},}})", text)
    if not decimal:
        return Fraction(0)
    size = abs(Fraction(Decimal(text)))
    half_of_last_place = Fraction(1, 2 * 10 ** len(decimal[1]))
    if half_of_last_place > size / 10**4:  # too few significant digits
        return Fraction(0)
    return max(half_of_last_place, size / 10**15)  # a printed float's last digit is noise
