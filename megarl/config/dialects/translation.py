"""Translates a script or a command line into a checked recipe."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megarl.config import load
from megarl.config.dialects import areal, verl
from megarl.config.dialects.ledger import Gpus, Ledger, Verdict
from megarl.config.dialects.script import read_script
from megarl.config.dialects.words import gaps
from megarl.config.schema import Config
from megarl.errors import InputError

_DIALECTS = {"verl": verl, "areal": areal}
# The few names that verl has too mean the same in both, and are left to the dialect.
_SHARED_NAMES = ("data.shuffle", "data.prompt_key", "algorithm.gamma", "algorithm.lam")
_OWN_PREFIXES = tuple(f"{name}." for name in dict(load.keys()) if name not in _SHARED_NAMES)
_MAX_SCRIPT_BYTES = 1 << 18


@dataclass(frozen=True)
class Translation:
    """A command as a recipe, with a verdict for each of its keys."""

    dialect: str
    recipe: dict[str, Any]  # nested, as in a YAML file
    verdicts: list[Verdict]
    traps: list[str]
    gpus: Gpus
    # The key behind each setting that one decided. The other settings are the peer's defaults.
    stated: dict[str, str]

    @property
    def refused(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.verdict == "refused"]

    @property
    def engine_gpus(self) -> int:
        """The GPUs that the engines take beside the trainers'."""
        count = self.recipe["rollout"].get("gpus")
        return count if isinstance(count, int) else 0

    @property
    def summary(self) -> str:
        counts = Counter[str](verdict.verdict for verdict in self.verdicts)
        cells = ", ".join(f"{counts[name]} {name}" for name in ("mapped", "ignored", "refused"))
        return f"{len(self.verdicts)} {self.dialect} keys: {cells}"

    def refusing(self, setting: str, why: str) -> "Translation":
        """The same, but with the key behind a setting refused."""
        refusal = Verdict(self.stated.get(setting, setting), "refused", why)
        verdicts = {verdict.key: verdict for verdict in (*self.verdicts, refusal)}
        return replace(self, verdicts=list(verdicts.values()))

    def as_yaml(self) -> str:
        return load.dump_values(self.recipe)

    def config(self) -> Config:
        """The recipe as a checked config. Raises if a key was refused."""
        if self.refused:
            lines = "".join(f"\n  {verdict.key}: {verdict.note}" for verdict in self.refused)
            raise InputError(f"these keys are refused. Change or remove them:{lines}")
        return load.validate(self.recipe)


def translate_file(
    path: Path, environment: Mapping[str, str], extra_args: Sequence[str] = ()
) -> Translation:
    """Translates a shell script or a list of keys without running it. `extra_args` override it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SCRIPT_BYTES + 1)
        if len(data) > _MAX_SCRIPT_BYTES or b"\0" in data:
            raise InputError(f"it is no text of at most {_MAX_SCRIPT_BYTES >> 10} KiB.")
        script = read_script(data.decode("utf-8-sig", "replace"), environment, str(path))
        keys = Ledger(script.arguments, extra_args, script.entry)
        keys.traps += script.warnings
        return _translate(script.dialect, keys, None)
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def translate_arguments(
    dialect: str, arguments: Sequence[str], ranks: int | None = None
) -> Translation:
    """Translates `verl` or `areal` keys. `ranks` replaces the command's own count of trainers."""
    return _translate(dialect, Ledger(arguments), ranks)


def _translate(dialect: str, keys: Ledger, ranks: int | None) -> Translation:
    own_settings = _own_settings(keys)
    gpus = _DIALECTS[dialect].translate(keys, ranks)
    _refuse_unknowns(keys)
    recipe = _recipe(keys.settings, own_settings)
    if "path" not in recipe.get("model", {}):
        keys.traps.append(f"No model is named. Add {_DIALECTS[dialect].MODEL} or model.path.")
    if not recipe["data"]["train"]:
        keys.traps.append("No prompt file is named. Add data.train=FILE before training.")
    if recipe["run"]["save_every"] == 0:
        keys.traps.append("NO WEIGHTS ARE SAVED, as the command asks. To save, set run.save_every.")
    stated = keys.sources | {key: key for key in keys.given if _is_own(key)}
    translation = Translation(dialect, recipe, keys.final_verdicts(), keys.traps, gpus, stated)
    return translation if translation.refused else _with_bad_values_refused(translation)


def _with_bad_values_refused(translation: Translation) -> Translation:
    """Checks the recipe, and blames each complaint on the key behind a setting that it names."""
    try:
        load.validate(load.merge({"model": {"path": "unnamed"}}, translation.recipe))
    except InputError as error:
        for complaint in str(error).splitlines():
            names = re.findall(r"[a-z_]+(?:\.[a-z]\w*)+", complaint) or ["the recipe"]
            stated = [
                setting
                for name in names
                for setting in translation.stated
                if f".{name}." in f".{setting}." or name.startswith(f"{setting}.")
            ]
            translation = translation.refusing([*stated, *names][0], complaint.removesuffix("."))
    return translation


def _refuse_unknowns(keys: Ledger) -> None:
    if not keys.unknowns:
        return
    lines = "".join(f"\n  {name}, for {', '.join(users)}" for name, users in keys.unknowns.items())
    raise InputError(
        "the script is never run, so these values are unknown. Set each variable in the "
        f"environment, or give its keys after the file's name:{lines}"
    )


def _recipe(settings: Mapping[str, Any], overrides: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Nests the dotted settings and applies the overrides. Sections are in the schema's order."""
    merged: dict[str, Any] = {}
    for key, value in settings.items():
        nested = value
        for name in reversed(key.split(".")):
            nested = {name: nested}
        merged = load.merge(merged, nested)
    for override in overrides:
        merged = load.merge(merged, override)
    return {section: merged[section] for section in Config.model_fields if section in merged}


def _own_settings(keys: Ledger) -> list[dict[str, Any]]:
    """megarl's own settings among the keys, as overrides."""
    overrides = []
    for key, text in keys.given.items():
        if not _is_own(key):
            continue
        keys.record_gaps(text, key)
        keys.mapped(key, "megarl's own setting, which wins")
        if gaps(text):
            continue
        try:
            overrides.append(load.parse_override(f"{key}={text}"))
        except InputError as error:
            keys.refuse(key, str(error).removesuffix("."))
    return overrides


def _is_own(key: str) -> bool:
    return f"{key}.".startswith(_OWN_PREFIXES)
