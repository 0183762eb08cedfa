"""A command's Hydra keys, the recipe that grows from them, and a verdict for each."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import yaml

from megarl.config.dialects.values import parse_value
from megarl.config.dialects.words import gaps, known_text, readable
from megarl.errors import InputError

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", list: "a list"}
_CLOSE = 0.8  # how alike a known key's parts must be to a misspelt one's


@dataclass(frozen=True)
class Verdict:
    """What became of one key of the command, and why."""

    key: str
    verdict: Literal["mapped", "ignored", "refused"]
    note: str


@dataclass(frozen=True)
class Gpus:
    """The machines that the command asks for."""

    nodes: int
    per_node: int
    trainers: int  # over all nodes; the recipe's `rollout.gpus` come on top


class Unsupported(NamedTuple):
    """A feature that megarl lacks, and the values of its key that don't ask for it."""

    feature: str  # completes "megarl has no ..."
    harmless: tuple[Any, ...] = ()


class Ledger:
    """The state of a translation: the command's keys, megarl's settings, and the verdicts.

    A dialect reads each key that it knows, and then maps, ignores or refuses it. The first
    verdict on a key stands, except that a refusal replaces any other.
    """

    def __init__(
        self, arguments: Sequence[str], overrides: Sequence[str] = (), program: str = ""
    ) -> None:
        self.program = program  # that the command starts, if it names one
        self.given: dict[str, str] = {}  # the command's keys, and their values as typed
        self.added: set[str] = set()  # the keys written with Hydra's plus
        self.settings: dict[str, Any] = {}  # by megarl's dotted keys
        self.sources: dict[str, str] = {}  # the given key behind each setting
        self.verdicts: dict[str, Verdict] = {}
        self.traps: list[str] = []  # warnings of what the command's author may not expect
        self.unknowns: dict[str, list[str]] = {}  # unknown variables, and the keys made of them
        self._recognized: set[str] = set()  # the keys that the dialect asked about
        for key, text in self._split_arguments(arguments):
            if key in self.given:
                values = f"{readable(self.given[key])}, then {readable(text)}"
                self.traps.append(f"{key} is given twice: {values}. The last one counts.")
            self.given[key] = text
        self.original = list(self.given)  # the author's keys, without the overrides
        self.given.update(self._split_arguments(overrides))

    def _split_arguments(self, arguments: Sequence[str]) -> list[tuple[str, str]]:
        """Each argument as its key and the text of its value."""
        pairs = []
        words = iter(arguments)
        for word in words:
            key, equals, text = word.partition("=")
            if gaps(key):
                self.record_gaps(key, "further keys")
            elif key.startswith("-") and not equals:  # a flag of Hydra's, and then its value
                pairs.append((key, next(words, "")))
            elif key.startswith(("-", "~")):  # a flag with its value, or a key to delete
                pairs.append((key, text))
            elif key and equals:
                if key.startswith("+"):
                    self.added.add(key[1:])
                pairs.append((key.lstrip("+"), text))
            else:
                raise InputError(
                    f"{readable(word)} is no setting. Write KEY=VALUE, with no spaces."
                )
        return pairs

    def record_gaps(self, text: str, key: str) -> None:
        """Records that `key` needs the unknown variables in `text`."""
        for name in gaps(text):
            users = self.unknowns.setdefault(name, [])
            if key not in users:
                users.append(key)

    def get(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """A key's value, of type `kind` or else of the default's.

        `null` asks for the default. A value of another type refuses the key, and gets it too.
        """
        self._recognized.add(key)
        text = self._resolve_references(self.given.get(key, ""))
        text = self._without_unset_folders(text, key)
        self.record_gaps(text, key)
        if not text or gaps(text):
            return default
        value = parse_value(text)
        if value is None:
            return default
        if "${" in text:
            self.refuse(key, f"{text} refers to something unsaid. Write the value itself")
            return default
        if kind is None:
            kind = type(value if default is None else default)
        if kind is str:
            return value if isinstance(value, str) else text
        if kind is list and isinstance(value, str):
            return [value]
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            self.refuse(key, f"it is {text}, but must be {_KINDS.get(kind, 'a mapping')}")
            return default
        return value

    def _without_unset_folders(self, text: str, key: str) -> str:
        """A path as bash reads it when a variable in it is not set, with a warning."""
        path = known_text(text)
        if not gaps(text) or not path or "/" not in path:
            return text
        trap = f"{', '.join(gaps(text))} is not set, so {key} is {path}."
        if trap not in self.traps:
            self.traps.append(trap)
        return path

    def _resolve_references(self, text: str) -> str:
        """Replaces each of Hydra's `${other.key}` by that key's text, if it is given."""
        return re.sub(r"\$\{([\w.]+)\}", lambda match: self.given.get(match[1], match[0]), text)

    def limit(self, key: str) -> int | None:
        """A whole number of which 0 or less means that there is no limit, which is None."""
        value: int = self.get(key, 0)
        return value if value > 0 else None

    def count(self, key: str, default: int) -> int:
        """A whole number that must be at least 1."""
        value: int = self.get(key, default)
        if value < 1:
            self.refuse(key, f"it is {value}, but must be 1 or more")
            return default
        return value

    def label(self, key: str, default: str | None = None) -> str | None:
        """A name or an output folder. An unknown variable in it gives None, and no error."""
        missing = gaps(self.given.get(key, ""))
        if missing:
            self.ignore(key, f"{', '.join(missing)} is not set, and it only names the run")
            return None
        return self.get(key, default, str)  # type: ignore[no-any-return]

    def spelling(self, *keys: str) -> str:
        """The first of a setting's several names that has a value. The others are ignored."""
        given = [key for key in keys if key in self.given]
        with_value = [key for key in given if self.given[key].lower() != "null"]
        chosen = [*with_value, *given, *keys][0]
        for key in set(keys) - {chosen}:
            self.ignore(key, f"{chosen} takes its place")
        return chosen

    def put(self, target: str, value: Any, *keys: str, why: str = "") -> Any:
        """Sets megarl's `target` to `value` and returns it. The `keys` behind it are mapped."""
        self.settings[target] = value
        as_list = yaml.safe_dump([value], default_flow_style=True, width=math.inf)
        note = f"{target}={as_list.strip()[1:-1]}"
        if why:
            note += f" ({why})"
        for key in keys:
            earlier = self.verdicts.get(key)
            if key not in self.given or (earlier and earlier.verdict != "mapped"):
                continue
            notes = f"{earlier.note}; {note}" if earlier else note
            self.verdicts[key] = Verdict(key, "mapped", notes)
            self.sources[target] = key
        return value

    def copy(self, key: str, target: str, default: Any, kind: type | None = None) -> Any:
        """Sets `target` to the value of `key`, and returns it."""
        return self.put(target, self.get(key, default, kind), key)

    def copy_mapping(self, source: str, target: str) -> None:
        """Copies a mapping, whether it is given whole or a key at a time."""
        for key in self.undecided(re.escape(source) + r"(\..+)?"):
            self.copy(key, target + key.removeprefix(source), {} if key == source else None)

    def choose(self, key: str, target: str, default: str, choices: Mapping[str, Any]) -> Any:
        """Sets `target` to what `choices` has for the value of `key`, and returns it."""
        value = self.get(key, default)
        if value not in choices:
            self.refuse(key, f"megarl lacks {value}. It has {', '.join(choices)}")
        return self.put(target, choices.get(value, choices[default]), key)

    def mapped(self, key: str, note: str) -> None:
        """Marks a key as mapped, though it is no one setting."""
        self._judge(Verdict(key, "mapped", note))

    def ignore(self, key: str, why: str) -> None:
        """Marks a key as having no effect on the result."""
        self._judge(Verdict(key, "ignored", why))

    def refuse(self, key: str, why: str) -> None:
        """Refuses a key, even one that is not given: its default may be what megarl lacks."""
        self.verdicts[key] = Verdict(key, "refused", why)

    def _judge(self, verdict: Verdict) -> None:
        self._recognized.add(verdict.key)
        if verdict.key in self.given:
            self.verdicts.setdefault(verdict.key, verdict)

    def undecided(self, pattern: str = ".*") -> list[str]:
        """The given keys that match `pattern` and have no verdict yet."""
        matching = [key for key in self.given if re.fullmatch(pattern, key)]
        return [key for key in matching if key not in self.verdicts]

    def ignore_all(self, reasons: Mapping[str, str]) -> None:
        """Ignores the undecided keys that match each pattern, for its reason."""
        for pattern, why in reasons.items():
            for key in self.undecided(pattern):
                self.ignore(key, why)

    def refuse_unsupported(self, features: Mapping[str, Unsupported]) -> None:
        """Refuses the undecided keys that match each pattern, or ignores them if harmless."""
        for pattern, (feature, harmless) in features.items():
            for key in self.undecided(pattern):
                if self.get(key) in (None, *harmless):
                    self.ignore(key, "at this value, megarl does the same without it")
                else:
                    self.refuse(key, f"megarl has no {feature}")

    def require(self, pattern: str, value: Any, feature: str) -> None:
        """Refuses the matching keys unless they are `value`, or one of a tuple of values."""
        harmless = value if isinstance(value, tuple) else (value,)
        self.refuse_unsupported({pattern: Unsupported(feature, harmless)})

    def final_verdicts(self) -> list[Verdict]:
        """Refuses the keys that are still undecided, and lists all verdicts in the given order."""
        for key in self.undecided():
            close = sorted(x for x in self._recognized - self.given.keys() if _is_close(key, x))
            hint = f" Did you mean {close[0]}?" if close else ""
            self.refuse(key, f"megarl doesn't know this key, so it may change the result.{hint}")
        return [self.verdicts[key] for key in self.given | self.verdicts]


def _is_close(typed: str, known: str) -> bool:
    """Whether two keys differ only by a slip, both in their sections and in their last parts."""
    parts = zip(typed.rpartition(".")[::2], known.rpartition(".")[::2], strict=True)
    return all(difflib.SequenceMatcher(None, a, b).ratio() >= _CLOSE for a, b in parts)
