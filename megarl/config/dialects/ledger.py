"""A command's Hydra keys, the recipe that grows from them, and a verdict for each."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from megarl.config.dialects.words import gaps, shown
from megarl.errors import InputError, did_you_mean

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", list: "a list"}


@dataclass(frozen=True)
class Verdict:
    key: str
    verdict: Literal["mapped", "ignored", "refused"]
    note: str


@dataclass(frozen=True)
class Gpus:
    nodes: int
    per_node: int
    trainers: int  # over all nodes; the recipe's `rollout.gpus` come on top


class Ledger:
    def __init__(self, arguments: Sequence[str], overrides: Sequence[str] = ()) -> None:
        self.given: dict[str, str] = {}
        self.added: set[str] = set()  # written with Hydra's plus
        self.settings: dict[str, Any] = {}  # megarl's dotted keys
        self.sources: dict[str, str] = {}  # the given key behind each
        self.verdicts: dict[str, Verdict] = {}
        self.traps: list[str] = []
        self.needs: dict[str, list[str]] = {}  # unknown variables, and the keys made of them
        self._known: set[str] = set()
        for key, text in self._pairs(arguments):
            if key in self.given:
                values = f"{shown(self.given[key])}, then {shown(text)}"
                self.traps.append(f"{key} is given twice: {values}. The last one counts.")
            self.given[key] = text
        self.original = list(self.given)  # the author's keys, without those added now
        self.given.update(self._pairs(overrides))

    def _pairs(self, arguments: Sequence[str]) -> list[tuple[str, str]]:
        pairs, words = [], iter(arguments)
        for word in words:
            key, equals, text = word.partition("=")
            if gaps(key):
                self.need(key, "further keys")
            elif key.startswith(("-", "~")):  # Hydra's flags, and its way to delete a key
                pairs.append((key, text if equals or key[0] == "~" else next(words, "")))
            elif key and equals:
                self.added.update([key[1:]] if key[0] == "+" else [])
                pairs.append((key.lstrip("+"), text))
            else:
                raise InputError(f"{shown(word)} is no setting. Write KEY=VALUE, with no spaces.")
        return pairs

    def need(self, text: str, key: str) -> None:
        for name in gaps(text):
            self.needs[name] = list(dict.fromkeys([*self.needs.get(name, []), key]))

    def get(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """The value, of `kind` or of the default's type. `null` asks for the default."""
        self._known.add(key)
        # Hydra's references to other keys
        text = re.sub(
            r"\$\{([\w.]+)\}", lambda m: self.given.get(m[1], m[0]), self.given.get(key, "")
        )
        self.need(text, key)
        if not text or gaps(text) or (value := _parse(text)) is None:
            return default
        if "${" in text:
            raise InputError(f"{key}={text} refers to something unsaid. Write the value itself.")
        kind = kind or (type(value) if default is None else type(default))
        if kind is str:
            return value if isinstance(value, str) else text
        if kind is list and isinstance(value, str):
            return [value]
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            raise InputError(f"{key} is {text}, but must be {_KINDS.get(kind, 'a mapping')}.")
        return value

    def count(self, key: str, default: int) -> int:
        if (value := self.get(key, default)) < 1:
            raise InputError(f"{key} is {value}, but must be 1 or more.")
        return int(value)

    def label(self, key: str, default: str | None = None) -> str | None:
        """A name or an output folder: not worth stopping for if a variable in it is unknown."""
        if missing := gaps(self.given.get(key, "")):
            self.ignore(key, f"{', '.join(missing)} is not set, and it only names the run")
            return None
        return self.get(key, default, str)  # type: ignore[no-any-return]

    def spelling(self, *keys: str) -> str:
        """Of one setting's names, the first that is given."""
        chosen = next((key for key in keys if key in self.given), keys[0])
        for key in set(keys) - {chosen}:
            self.ignore(key, f"{chosen} takes its place")
        return chosen

    def put(self, target: str, value: Any, *keys: str, why: str = "") -> Any:
        """Sets megarl's `target`, which `keys` decided."""
        self.settings[target] = value
        text = yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
        for key in keys:
            if key in self.given and (key not in self.verdicts or self._is(key, "mapped")):
                before = f"{self.verdicts[key].note}; " if key in self.verdicts else ""
                note = f"{before}{target}={text}" + (f" ({why})" if why else "")
                self.verdicts[key], self.sources[target] = Verdict(key, "mapped", note), key
        return value

    def copy(self, key: str, target: str, default: Any, kind: type | None = None) -> Any:
        return self.put(target, self.get(key, default, kind), key)

    def choose(self, key: str, target: str, default: str, choices: Mapping[str, Any]) -> Any:
        value = self.get(key, default)
        if value not in choices:
            self.refuse(key, f"megarl lacks {value}. It has {', '.join(choices)}")
        return self.put(target, choices.get(value, choices[default]), key)

    def mapped(self, key: str, note: str) -> None:
        self._judge(Verdict(key, "mapped", note))

    def ignore(self, key: str, why: str) -> None:
        self._judge(Verdict(key, "ignored", why))

    def refuse(self, key: str, why: str) -> None:
        """Also if the key is unsaid, and its default is what can't be had."""
        self.verdicts[key] = Verdict(key, "refused", why)

    def _judge(self, verdict: Verdict) -> None:
        self._known.add(verdict.key)
        if verdict.key in self.given:
            self.verdicts.setdefault(verdict.key, verdict)

    def _is(self, key: str, verdict: str) -> bool:
        return self.verdicts[key].verdict == verdict

    def open(self, pattern: str = ".*") -> list[str]:
        """The matching keys that have no verdict yet."""
        return [k for k in self.given if k not in self.verdicts and re.fullmatch(pattern, k)]

    def ignore_all(self, reasons: Mapping[str, str]) -> None:
        for pattern, why in reasons.items():
            for key in self.open(pattern):
                self.ignore(key, why)

    def lack(self, features: Mapping[str, tuple[str, tuple[Any, ...]]]) -> None:
        """Each pattern has a feature that megarl lacks, and the values that ask for none of it."""
        for pattern, (feature, harmless) in features.items():
            for key in self.open(pattern):
                if self.get(key) in (None, *harmless):
                    self.ignore(key, "at this value, megarl does the same without it")
                else:
                    self.refuse(key, f"megarl has no {feature}")

    def close(self) -> list[Verdict]:
        """In the command's order."""
        for key in self.open():
            hint = did_you_mean(key, sorted(self._known - self.given.keys())).rstrip()
            self.refuse(key, f"megarl doesn't know this key, so it may change the result.{hint}")
        return [self.verdicts[key] for key in self.given | self.verdicts]


def _parse(text: str) -> Any:
    """Hydra's values. Unlike YAML's, `1e-6` is a number, `no` is text and `{a:1}` is a mapping."""
    if text[0] in "[{":
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return _scalars(yaml.load(re.sub(r"([{,] *\w+):", r"\1: ", text), yaml.BaseLoader))
    return _scalars(text)


def _scalars(value: Any) -> Any:
    if isinstance(value, list):
        return [_scalars(item) for item in value]
    if isinstance(value, dict):
        return {key: _scalars(item) for key, item in value.items()}
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(value)):
                return number
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)
