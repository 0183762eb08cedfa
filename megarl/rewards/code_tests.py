"""The ground truth of a code row: reading its tests, and comparing a program's answers."""

import json
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tests:
    form: str  # functional, pytest, script or call: a function of sandbox/forms.py
    text: str = ""  # the tests' source, or the name of the function to call
    cases: tuple[tuple[Any, Any], ...] = ()


def read_tests(truth: Any) -> Tests:
    """Raises a ValueError that completes the sentence "The ground truth ..."."""
    if isinstance(truth, str):
        try:
            truth = json.loads(truth)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON ({error})") from None
    if not isinstance(truth, dict):
        raise ValueError("is not a JSON object")
    for form in ("functional", "pytest"):
        if (text := truth.get(form)) is not None:  # parquet fills absent keys with nulls
            if not (isinstance(text, str) and text.strip()):
                raise ValueError(f'has no source code under "{form}"')
            return Tests(form, text)
    inputs, outputs, name = truth.get("inputs"), truth.get("outputs"), truth.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise ValueError("has no tests")
    if len(inputs) != len(outputs):
        raise ValueError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    if not name:
        return Tests("script", "", tuple(zip(map(_text, inputs), map(_text, outputs), strict=True)))
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f'has {name!r:.40} as "fn_name"')
    return Tests("call", name, tuple(map(_call, inputs, outputs)))


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"has a case that is neither text nor a list of lines: {value!r:.40}")
    return "\n".join(map(str, lines))


def _call(given: Any, expected: Any) -> tuple[list[Any], Any]:
    """Either values, or JSON text with one argument a line."""
    if isinstance(given, list):
        return given, expected
    try:
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return arguments, json.loads(expected) if isinstance(expected, str) else expected
    except (ValueError, AttributeError):
        raise ValueError(f"has a call that is not JSON: {given!r:.40}, {expected!r:.40}") from None


def same_value(report: bytes, expected: Any) -> bool:
    try:
        value = json.loads(report)
    except (ValueError, RecursionError):
        return False
    return expected in (value, [value])  # APPS and TACO wrap most results in a list


def same_words(output: str, expected: str) -> bool:
    """Line by line, whatever the spacing. Where a decimal is expected, a close one will do."""
    ours, theirs = ([s.split() for s in t.splitlines() if s.strip()] for t in (output, expected))
    return len(ours) == len(theirs) and all(
        a == b or (len(a) == len(b) and all(map(_same_word, a, b)))
        for a, b in zip(ours, theirs, strict=True)
    )


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or (
            "." in expected
            and math.isclose(float(word), float(expected), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False
