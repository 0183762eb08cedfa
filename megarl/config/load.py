"""Recipes that extend each other, `section.key=value` overrides, and errors that give the fix."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from megarl.config.algorithm import PRESETS, Algorithm
from megarl.config.schema import Config, Stage
from megarl.config.section import Section
from megarl.errors import InputError, did_you_mean

_SOURCES = "reward.sources"  # its keys are data sources, whose dots divide nothing


class Loader(yaml.SafeLoader):
    """YAML in which 1e-6 is a number and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key with its field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "recipes", package.parent / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """`recipe` is a YAML file or a bundled name. Later overrides win."""
    return validate(_read(_find(recipe, Path()), ()), overrides)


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
    class Dumper(yaml.SafeDumper):  # quotes the strings that Loader would read as numbers
        yaml_implicit_resolvers = Loader.yaml_implicit_resolvers

    return yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and value and prefix + str(key) != _SOURCES
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _find(recipe: str, folder: Path) -> Path:
    path, bundled = folder / Path(recipe).expanduser(), bundled_recipes()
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
        values = yaml.load(path.read_bytes(), Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. Correct the YAML.") from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} can't be read as YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold sections such as `model:` and `data:`.")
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
    before, after = base.get("algorithm"), new.get("algorithm")
    if isinstance(before, dict) and isinstance(after, dict) and "name" in before.keys() & after:
        with suppress(ValidationError):  # reported later, with all the rest
            usual = Algorithm(name=before["name"]).model_dump()
            stale = {k for preset in PRESETS.values() for k in preset if before.get(k) == usual[k]}
            base = base | {"algorithm": {k: v for k, v in before.items() if k not in stale}}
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
        return {"reward": {"sources": {source: None if text == "null" else text}}}
    field = dict(keys()).get(key)
    kind = field.annotation if field else None
    value: Any = text
    # Paths stay as typed, even those that YAML would read as a number or a mapping.
    is_path = kind in (str, str | None) or (kind == list[str] and not text.startswith("["))
    if not is_path or text in ("null", ""):
        try:
            value = yaml.load(text, Loader)
        except (yaml.YAMLError, ValueError):
            raise InputError(f"{key}: {text} is not valid YAML. Check its brackets.") from None
    if kind == list[str] and value is None:
        value = []
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _explain(error: ValidationError) -> str:
    known = dict(keys())
    lines, wanted = [], dict[tuple[str, str], list[str]]()
    for problem in error.errors():
        key, value = ".".join(map(str, problem["loc"])), problem["input"]
        if "stages" in problem["loc"][2:-1]:
            lines.append(f"rollout.max_response_tokens: {_explain_stage(problem)}")
        elif problem["type"] == "extra_forbidden":
            while isinstance(value, dict) and value:
                name, value = next(iter(value.items()))
                key += f".{name}"
            moved = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = did_you_mean(key, moved) or did_you_mean(key, known)
            if len(moved) == 1:
                hint = f" Did you mean {moved[0]}?"
            if key in known:
                hint = " In a recipe, nest the key under its section."
            lines.append(f"{key} is not a setting.{hint or ' docs/config.md lists them all.'}")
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
    lines += [f"{k} is {v}, but must be {' or '.join(w)}." for (k, v), w in wanted.items()]
    return "\n".join(lines)


def _explain_stage(problem: ErrorDetails) -> str:
    stage, name = f"stage {int(problem['loc'][3]) + 1}", str(problem["loc"][-1])
    if problem["type"] == "model_type":
        return f"{stage} must be like {{tokens: 16384, from_step: 1041}}."
    if problem["type"] == "missing":
        return f"{stage} lacks {name}. Add it."
    if problem["type"] == "extra_forbidden":
        return f"{stage} has {name}, which is no setting.{did_you_mean(name, Stage.model_fields)}"
    return f"{name} of {stage} is {problem['input']!r}. {problem['msg']}."
