"""Parses the value of a Hydra key."""

import contextlib
import math
import re
from typing import Any

import yaml

_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_value(text: str) -> Any:
    """A value as Hydra reads it. Unlike in YAML, `1e-6` is a number and `no` is text."""
    if text[0] in "[{":
        spaced = re.sub(r"([{,] *\w+):", r"\1: ", text)  # to YAML, `{a:1}` has no value
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return _convert(yaml.load(spaced, yaml.BaseLoader))
    return _convert(text)


def _convert(value: Any) -> Any:
    """Gives each string in a nested value its type."""
    if isinstance(value, list):
        return [_convert(item) for item in value]
    if isinstance(value, dict):
        return {key: _convert(item) for key, item in value.items()}
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            number = kind(value)
            if math.isfinite(number):
                return number
    return _CONSTANTS.get(value.lower(), value)
