"""The ground truth of a code row: reading its tests, and comparing a program's answers."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_TOLERANCE = 1e-6
_LEETCODE_DECIMALS = 5  # it rounds every float that it prints


@dataclass(frozen=True)
class Tests:
    """A row's tests: either source code, or pairs of an input and its right result."""

    form: str  # functional, pytest, script or call: a function of sandbox/forms.py
    text: str = ""  # the tests' source, or the name of the function to call
    cases: tuple[tuple[Any, Any], ...] = ()
    # APPS and TACO put each result of most problems in a list of one item.
    may_be_wrapped: bool = False


def read_tests(truth: Any) -> Tests:
    """Raises a ValueError that completes the sentence "The ground truth ..."."""
    if isinstance(truth, str):
        try:
            truth = json.loads(truth, parse_int=_long_int)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON ({error})") from None
    if isinstance(truth, list):
        truth = _from_listed_cases(truth)
    if not isinstance(truth, dict):
        raise ValueError("is not a JSON object")
    for form in ("functional", "pytest"):
        text = truth.get(form)
        if text is None:  # parquet fills absent keys with nulls
            continue
        if not (isinstance(text, str) and text.strip()):
            raise ValueError(f'has no source code under "{form}"')
        return Tests(form, text)
    return _read_cases(truth.get("inputs"), truth.get("outputs"), truth.get("fn_name"))


def _long_int(digits: str) -> int:
    """Like `int`, which refuses more than 4,300 digits."""
    return int(Decimal(digits))


def _from_listed_cases(cases: list[Any]) -> dict[str, Any]:
    """Turns a list of {"input", "output"} into "inputs", "outputs" and "fn_name"."""
    names = []
    for case in cases:
        if not (isinstance(case, dict) and "input" in case and "output" in case):
            raise ValueError(f'has a case without "input" and "output": {case!r:.40}')
        metadata = case.get("metadata")
        name = case.get("fn_name")
        if not name and isinstance(metadata, dict):
            name = metadata.get("func_name")
        is_call = case.get("testtype") == "functional" or case.get("type") == "function_call"
        if is_call and not name:
            raise ValueError('has a case that calls a function, but no "fn_name" in it')
        names.append(name or None)
    if any(name != names[0] for name in names):
        raise ValueError('has cases that differ in "fn_name"')
    return {
        "inputs": [case["input"] for case in cases],
        "outputs": [case["output"] for case in cases],
        "fn_name": names[0] if names else None,
    }


def _read_cases(inputs: Any, outputs: Any, name: Any) -> Tests:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise ValueError("has no tests")
    if len(inputs) != len(outputs):
        raise ValueError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    if not name:
        return Tests("script", "", tuple(zip(map(_text, inputs), map(_text, outputs), strict=True)))
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f'has {name!r:.40} as "fn_name"')
    cases = tuple(map(_call, inputs, outputs))
    may_be_wrapped = all(isinstance(result, list) and len(result) == 1 for _, result in cases)
    return Tests("call", name, cases, may_be_wrapped)


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"has a case that is neither text nor a list of lines: {value!r:.40}")
    return "\n".join(map(str, lines))


def _call(given: Any, expected: Any) -> tuple[list[Any], Any]:
    """The arguments and the result, from values or from JSON text with one argument a line."""
    if isinstance(given, list):
        return given, expected
    try:
        lines = [line for line in given.split("\n") if line.strip()]
        arguments = [json.loads(line, parse_int=_long_int) for line in lines]
        if not isinstance(expected, str):
            return arguments, expected
        # A Decimal remembers how many digits were written.
        return arguments, json.loads(expected, parse_int=_long_int, parse_float=Decimal)
    except (ValueError, AttributeError):
        raise ValueError(f"has a call that is not JSON: {given!r:.40}, {expected!r:.40}") from None


def same_value(report: bytes, expected: Any, may_be_wrapped: bool) -> bool:
    """Whether a call's result, as JSON, is the expected one."""
    try:
        value = json.loads(report, parse_int=Decimal)  # of any length, and read in linear time
        return _same(value, expected) or (may_be_wrapped and _same([value], expected))
    except (ValueError, RecursionError):
        return False


def _same(value: Any, expected: Any) -> bool:
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_same, value, expected))
    if isinstance(value, dict) and isinstance(expected, dict):
        return value.keys() == expected.keys() and all(_same(value[k], expected[k]) for k in value)
    if isinstance(value, float | Decimal) and isinstance(expected, float | Decimal):
        return _same_float(float(value), Decimal(str(expected)))
    return bool(value == expected)


def _same_float(value: float, written: Decimal) -> bool:
    expected = float(written)
    if math.isnan(expected):
        return math.isnan(value)
    if value.is_integer() and expected.is_integer():  # no rounding error makes one into another
        return value == expected
    margin = _TOLERANCE
    if written.as_tuple().exponent == -_LEETCODE_DECIMALS:
        margin = 0.501 * 10**-_LEETCODE_DECIMALS
    elif expected:
        margin = min(margin, abs(expected) / 100)  # so that 0 doesn't pass for a tiny result
    return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=margin)


def same_words(output: str, expected: str) -> bool:
    """Line by line, whatever the spacing. Where a decimal is expected, a close one will do."""
    ours = _words_by_line(output)
    theirs = _words_by_line(expected)
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _words_by_line(text: str) -> list[list[str]]:
    return [line.split() for line in text.splitlines() if line.strip()]


def _same_line(words: list[str], expected: list[str]) -> bool:
    if words == expected:
        return True
    return len(words) == len(expected) and all(map(_same_word, words, expected))


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or (
            "." in expected
            and math.isclose(float(word), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        )
    except ValueError:
        return False
