"""A value's unit: the words after it that say what is counted, and leave the value as it is."""

import re
from dataclasses import dataclass

from megarl.rewards.notation import SCALES, TEXT
from megarl.rewards.words import is_word

# Each measure's first name stands for the others. Plurals are implied.
_MEASURE_NAMES = (
    "meter metre m, centimeter centimetre cm, millimeter millimetre mm, kilometer kilometre km, "
    "decimeter dm, inch inches in, foot feet ft, yard yd, mile mi, acre, hectare ha, "
    "gram g, kilogram kg, milligram mg, pound lb £, ounce oz, ton tonne, "
    "liter litre l, milliliter millilitre ml, gallon gal, quart qt, pint pt, "
    "second sec s, millisecond ms, minute min, hour hr h, day, week, month, year yr, "
    "dollar usd $, cent ¢, euro eur €, yen yuan ¥, rupee rs ₹, won ₩, ruble ₽, percent %, "
    "degree deg °, radian rad, celsius c, fahrenheit f, kelvin k, newton n, joule j, watt w, "
    "volt v, ampere amp, ohm omega, hertz hz, pascal pa, micro mu, kilojoule kj, kilowatt kw, "
    "mole mol, kwh, rpm, calorie cal, kilocalorie kcal, kb, mb, gb, "
    "square sq squared, cubic cu cubed"
)
_MEASURES = {
    name: names.split()[0] for names in _MEASURE_NAMES.split(", ") for name in names.split()
}
_COMPOUNDS = {"mph": "mile hour", "kph": "km hour", "kmph": "km hour", "cc": "cubic cm"}
# These may head a longer unit: $5 is 5 dollars an hour, and 5° is 5°C.
_HEADS = {"dollar", "euro", "pound", "yen", "rupee", "degree"}
_FILLERS = {"a", "an", "the", "of", "per", "each", "total", "all", "unit", "old", "long", "us"}
# A word of arithmetic, comparison or doubt changes the value, so it is never dropped as a unit.
_CHANGES_VALUE = re.compile(
    rf"(?:{'|'.join(SCALES)}|\w+illion|mil|mn|bn|mln|bln|grand|gross|score|myriad|googol"
    r"|\w+illiard(?:en?)?|\w+illi?on(?:e|en|i)|thou|quarter"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|halve[sd]|third|fourth|fifth|sixth"
    r"|eighth|ninth|twelfth|\w+ieth)(?:th)?s?"
    r"|factorials?|doubled?|tripled?|twice|thrice|plus|minus|negative|negated|times|divided"
    r"|\w+upled?|added|subtracted|radical|exponent"
    r"|multiplied|over|root|power|raised|reciprocal|inverse|inverted|reversed|mod|modulo|base"
    r"|repeating|recurring|tau|phi|theta|alpha|beta|imaginary|mille|permille|basis"
    r"|than|least|most|max|maximum|minimum|above|below|under|up|upwards?|onwards?|beyond|ish"
    r"|not|no|never|nor|isn|is|but|except|excluded|excluding|if|unless|either|otherwise|vs|versus"
    r"|cannot|fails?|invalid|rejected|discarded|extraneous|neg"
    r"|maybe|perhaps|possibly|probably|guess|wrong|incorrect|false|impossible|am|pm|bc|bce"
)
_CURRENCY = re.compile(r"^([-+]?) ?(?:`?US)?(\\\$|[€£¥₹₩₽]|`?(?:USD|EUR|Rs)\b\.?) ?")
_BASE = re.compile(r"\(?(-?[\dA-F.]*\d[\dA-F.]*)\)?_\{\(?(\d+|`?[a-z]{3,})\)?\}")
_SIGN = r"\\\$|[€£¥₹₩₽¢°%]|\\Omega|\\mu"
_START = re.compile(rf"{_SIGN}|(?<![\\a-zA-Z`])\(?`?[a-zA-Z]|`|(?<=\d)['\"]|/ ?(?=`?[a-z]{{2}})")
_TOKEN = re.compile(rf"{_SIGN}|\\cdot|\^\{{-?[123]\}}|`?[a-zA-Z]+|.")
_LETTER_UNIT = re.compile(  # 5 m and 5 g/cm^3, where 5 x and 5 m/n have variables
    r"[mgshLNJWV]|(?:m|[mgLNJW]/(?:[mshL]|[ckm][mgL]|min|mol))(?:\^\{[23]\})?"
)
_PUNCTUATION = {" ", "/", ".", "(", ")", "-", "'", '"', r"\cdot"}


@dataclass(frozen=True)
class Quantity:
    """A value, with the known measures and the other words of its unit."""

    value: str
    measures: frozenset[str] = frozenset()
    nouns: frozenset[str] = frozenset()

    @property
    def has_unit(self) -> bool:
        return bool(self.measures or self.nouns)

    def conflicts_with(self, other: "Quantity") -> bool:
        """Whether both name a unit, and not the same one."""
        if not (self.has_unit and other.has_unit):
            return False
        fewer, more = sorted((self.measures, other.measures), key=len)
        if fewer and fewer != more and not (fewer < more and fewer <= _HEADS):
            return True
        if not (self.nouns <= other.nouns or other.nouns <= self.nouns):
            return True
        return (self.measures | self.nouns).isdisjoint(other.measures | other.nouns)


def read_quantity(text: str) -> Quantity:
    in_base = _BASE.fullmatch(text)
    if in_base and text[0] not in "ABCDEF":
        base = in_base[2] if in_base[2].isdigit() else ""
        return Quantity(in_base[1], frozenset([f"base {base}"] if base else []))
    words = []
    currency = _CURRENCY.match(text)
    if currency:
        words.append(currency[2].strip("\\`.").lower())
        text = currency[1] + text[currency.end() :]
    for start in _START.finditer(text):
        unit = _unit_words(text[: start.start()], text[start.start() :])
        if unit is not None:
            words += unit
            text = text[: start.start()].strip()
            break
    return _quantity(text, words)


def _quantity(value: str, words: list[str]) -> Quantity:
    measures = set()
    nouns = set()
    for word in " ".join(_COMPOUNDS.get(word, word) for word in words).split():
        measure = _measure(word)
        if measure:
            measures.add(measure)
        elif word not in _FILLERS and word != "units":
            nouns.add(re.sub(r"(?:ies|es|[sey])$", "", word))
    if "unit" in words or "units" in words:  # square units may be any
        measures -= {"square", "cubic"}
    return Quantity(value, frozenset(measures), frozenset(nouns))


def _measure(word: str) -> str | None:
    singular = word.removesuffix("s") if len(word) > 2 else word
    return _MEASURES.get(word) or _MEASURES.get(singular)


def _unit_words(value: str, tail: str) -> list[str] | None:
    """The words of the tail, if it is a unit of the value."""
    tokens = [token for token in _TOKEN.findall(tail) if token not in _PUNCTUATION]
    if not _can_have_unit(value, tail) or tail.count("(") != tail.count(")"):
        return None
    if not tokens:
        return ["foot" if tail == "'" else "inch"] if tail in ("'", "''", '"') else None
    if not _starts_unit(tokens[0], value, tail):
        return None
    words = []
    for token in tokens:
        word = token.strip("\\`").lower()
        if token.startswith("^{"):
            words.append({"2": "square", "3": "cubic"}.get(token[-2], "per"))
            continue
        counts_occasions = word == "times" and re.fullmatch(
            r"`?times(?: `?(?:a|per|each|in) .*)?", tail
        )
        if _CHANGES_VALUE.fullmatch(word) and not counts_occasions:
            return None
        if not (_measure(word) or word == "a" or (word.isalpha() and len(word) > 1)):
            return None
        words.append(word)
    if len(words) > 1 and "in" in words[1:-1]:  # 5 cm in length
        words.remove("in")
    return words


def _can_have_unit(value: str, tail: str) -> bool:
    """A constant can. With variables, only a unit in text is told from more variables."""
    if not re.search(r"(?:[\w})!]|\\%) ?$", value) or value.count("{") != value.count("}"):
        return False
    if re.search(r"\\(?:cdot|sin|cos|tan|cot|sec|csc|ln|log) ?$", value):
        return False
    if tail.startswith("°") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value):
        return False
    if tail.startswith("%") and re.search(r".[-+]", value):  # 1+5% is not 6%
        return False
    names = re.findall(r"`?[a-zA-Z]+", re.sub(r"\\[a-zA-Z]+", " ", value))
    if not names:
        return True
    is_expression = not any(TEXT in name or len(name) > 2 for name in names)
    return is_expression and not value.strip().isalpha() and tail.startswith((TEXT, "°"))


def _starts_unit(token: str, value: str, tail: str) -> bool:
    """Whether the first token is a unit's, rather than a variable or a product of them."""
    word = token.removeprefix(TEXT)
    is_spaced = value.endswith(" ")
    is_text = token.startswith(TEXT)
    if token.startswith("^") or word.lower() in ("squared", "cubed"):
        return False
    if token == r"\mu":
        return TEXT in tail
    if not word.isalpha():
        return True
    if len(word) == 1:
        if is_text:
            return word in "mgshlLNJWVACF" or (word == "K" and is_spaced)
        is_speed = re.fullmatch(r"m/s(?:\^\{2\})?", tail) is not None
        is_number = re.fullmatch(r"-?[\d.]+ ", value) is not None
        return is_speed or (is_number and _LETTER_UNIT.fullmatch(tail) is not None)
    if is_text:
        return not set(word) <= set("abcxyz")
    if _measure(word.lower()) or word in _COMPOUNDS:
        return is_spaced or word not in ("mg", "in", "ms", "mi", "pt", "qt", "rs", "pa", "ha")
    if word in ("st", "nd", "rd", "th"):
        return value.isdigit()
    return is_spaced and (is_word(word) or word in ("of", "per"))
