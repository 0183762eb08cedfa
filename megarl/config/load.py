"""Recipes that extend each other, `section.key=value` overrides, and errors that give the fix."""

import copy
import inspect
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from megarl.config.schema import Config, Stage, without_old_preset
from megarl.config.section import Section
from megarl.config.yaml_text import dump_yaml, load_yaml
from megarl.errors import InputError, did_you_mean

_SOURCES = "reward.sources"  # its keys are data sources, whose dots divide nothing
_FUNCTION = "reward.function"  # text, unless it is a list
_TEXT_TYPES = (str, str | None, list[str])


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key with its field. A section's own come before those that it inherits."""
    own = inspect.get_annotations(section)
    for name, field in sorted(section.model_fields.items(), key=lambda item: item[0] not in own):
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _text_keys() -> set[str]:
    typed = {key for key, field in keys() if field.annotation in _TEXT_TYPES}
    return {"extends", _FUNCTION} | typed


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    in_wheel = package / "recipes"
    in_checkout = package.parent / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(recipe: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`recipe` is a YAML file, a bundled name, or what such a file holds. Later overrides win."""
    if isinstance(recipe, str):
        values = _read(_find(recipe, Path()), ())
    else:
        values = _extended(_as_data(recipe, ""), Path("config"), ())
    return validate(values, overrides)


def _as_data(value: Any, key: str) -> Any:
    """A value from Python, as a YAML file would hold it."""
    if isinstance(value, Mapping):
        return {name: _as_data(item, f"{key}{name}.") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{key.removesuffix('.')} is a {type(value).__name__}, and settings hold only what "
            "YAML can. Pass a function as reward=, and callbacks as callbacks=."
        )
    return value


def validate(values: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`values` are nested, as in a recipe."""
    values = copy.deepcopy(values)
    for override in overrides:
        values = _layer(values, parse_override(override))
    try:
        return Config.model_validate({"model": {}} | values)
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def dump_config(config: Config) -> str:
    return dump_values(config.model_dump())


def dump_values(values: dict[str, Any]) -> str:
    return dump_yaml(values)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and value and prefix + str(key) != _SOURCES
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _find(recipe: str, folder: Path) -> Path:
    path = folder / Path(recipe).expanduser()
    bundled = bundled_recipes()
    if path.is_file():
        return path.resolve()
    if recipe in bundled:
        return bundled[recipe]
    raise InputError(
        f"{recipe} is neither a file nor a bundled recipe ({', '.join(bundled)})."
        + did_you_mean(recipe, bundled)
    )


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        raise InputError(f"{path} extends itself. Remove one `extends` from the cycle.")
    try:
        values = load_yaml(path.read_bytes(), _text_keys()) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_tab = "character '\\t'" in str(error.problem)
        fix = "Use spaces for tabs." if is_tab else "Correct the YAML."
        raise InputError(f"{path}, line {line}: {error.problem}. {fix}") from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} can't be read as YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold sections such as `model:` and `data:`.")
    return _extended(values, path, children)


def _extended(values: dict[str, Any], path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """A recipe's values, over those of the recipe that it extends."""
    parent = values.pop("extends", None)
    values = {name: section for name, section in values.items() if section is not None}
    _forget_importance(values)
    if parent is None:
        return values
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` takes one file or bundled recipe.")
    return _layer(_read(_find(parent, path.parent), (*children, path)), values)


def _forget_importance(values: dict[str, Any]) -> None:
    """A saved synchronous config spells out `none`, which must not outlast added staleness."""
    spelled = flatten(values)
    defaults = {"rollout.max_staleness": 0, "algorithm.importance.level": "none"}
    if all(spelled.get(key) == value for key, value in defaults.items()):
        values["algorithm"]["importance"].pop("level")


def _layer(base: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A new algorithm.name brings its defaults, though a saved config spells out the old one's."""
    before = base.get("algorithm")
    after = new.get("algorithm")
    if isinstance(before, dict) and isinstance(after, dict) and "name" in after:
        base = base | {"algorithm": without_old_preset(before)}
    return merge(base, new)


def merge(base: Any, new: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(new, dict)):
        return new
    return base | {key: merge(base.get(key), value) for key, value in new.items()}


def parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"{override} is no override. Write section.key=value.")
    if key.startswith(f"{_SOURCES}."):
        source = key.removeprefix(f"{_SOURCES}.")
        choice = parse_override(f"{_FUNCTION}={text}")["reward"]["function"]
        return {"reward": {"sources": {source: choice}}}
    field = dict(keys()).get(key)
    kind = field.annotation if field else None
    if key == _FUNCTION and not (text.startswith("[") and text.endswith("]")):
        kind = str
    value: Any = text
    # Paths stay as typed, even those that YAML would read as a number or a mapping.
    is_path = kind in (str, str | None) or (kind == list[str] and not text.startswith("["))
    if not is_path or text in ("null", ""):
        try:
            value = load_yaml(text, _text_keys(), key)
        except (yaml.YAMLError, ValueError) as error:
            problem = getattr(error, "problem", None) or error
            raise InputError(
                f"{key}: {text} is not valid YAML ({problem}). Check its brackets and quotes."
            ) from None
    if kind == list[str] and value is None:
        value = []
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _explain(error: ValidationError) -> str:
    known = dict(keys())
    lines = []
    wanted: dict[tuple[str, str], list[str]] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        value = problem["input"]
        if "stages" in problem["loc"][2:-1]:
            lines.append(f"rollout.max_response_tokens: {_explain_stage(problem)}")
        elif problem["type"] == "extra_forbidden":
            lines.append(_explain_unknown(key, value, known))
        elif problem["type"] == "missing":
            lines.append(f"{key} is required. {known[key].description}")
        elif problem["type"] == "value_error":
            lines.append(problem["msg"].removeprefix("Value error, "))
        elif problem["type"] == "model_type":
            lines.append(f"{key} is a section. Set its keys, as in {key}.KEY=VALUE.")
        else:  # a union reports once for each of its members
            key = next((k for k in known if f"{key}.".startswith(f"{k}.")), key)
            wanted.setdefault((key, repr(value)), []).append(
                problem["msg"].removeprefix("Input should be ")
            )
    for (key, shown), choices in wanted.items():
        lines.append(f"{key} is {shown}, but must be {' or '.join(choices)}.")
    return "\n".join(lines)


def _explain_unknown(key: str, value: Any, known: Collection[str]) -> str:
    while isinstance(value, dict) and value:  # a misspelt section: go on to its first key
        name, value = next(iter(value.items()))
        key += f".{name}"
    namesakes = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    if key in known:
        hint = " In a recipe, nest the key under its section."
    elif len(namesakes) == 1:
        hint = f" Did you mean {namesakes[0]}?"
    else:
        hint = did_you_mean(key, namesakes) or did_you_mean(key, known) or _neighbours(key, known)
    return f"{key} is not a setting.{hint}"


def _neighbours(key: str, known: Collection[str]) -> str:
    """A sentence that lists the settings, or the sections, that could stand in `key`'s place."""
    section = key.rpartition(".")[0]
    while section and not any(other.startswith(f"{section}.") for other in known):
        section = section.rpartition(".")[0]
    prefix = f"{section}." if section else ""
    inside = (other.removeprefix(prefix) for other in known if other.startswith(prefix))
    names = ", ".join(dict.fromkeys(other.partition(".")[0] for other in inside))
    return f" {section} has {names}." if section else f" The sections are {names}."


def _explain_stage(problem: ErrorDetails) -> str:
    stage = f"stage {int(problem['loc'][3]) + 1}"
    name = str(problem["loc"][-1])
    if problem["type"] == "model_type":
        return f"{stage} must be like {{tokens: 16384, from_step: 1041}}."
    if problem["type"] == "missing":
        return f"{stage} lacks {name}. Add it."
    if problem["type"] == "extra_forbidden":
        return f"{stage} has {name}, which is no setting.{did_you_mean(name, Stage.model_fields)}"
    return f"{name} of {stage} is {problem['input']!r}. {problem['msg']}."
