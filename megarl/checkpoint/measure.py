"""What a validation score measures. Only scores of the same measure compete for the best."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.checkpoint.state import saved_config
from megarl.config.schema import Config
from megarl.config.teacher import HELD_OUT_KL

# The settings of each section on which a score depends.
_SETTINGS: dict[str, Any] = {
    "run": {"best_metric"},
    "eval": {"samples_per_prompt", "temperature", "top_p", "top_k", "max_response_tokens"},
    "data": {"template", "template_kwargs", "system_prompt"},
    "rollout": {"stop", "max_turns", "environment_kwargs"},
    "reward": {
        "format_score": True,
        "kwargs": True,
        "judge": {"model", "rubric", "max_score"},
        "model": True,
    },
}
# Those on which the held-out KL to the teacher depends too.
_KL_SETTINGS = {"teacher": {"path", "revision", "by_source", "loss"}, "rollout": {"temperature"}}


def describe(config: Config, rows: str, reward_code: dict[str, str]) -> list[Any]:
    """A state's `measure`. `rows` and `reward_code` are digests, which the first release lacks."""
    names = [Path(name).name for name in config.data.val]
    digests = {"rows": rows, "code": reward_code}
    return [config.run.best_metric, names, config.eval.model_dump(mode="json"), digests]


def same_measure(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether the scores of two checkpoints' states mean the same."""
    if all(first.get(key) == second.get(key) for key in ("measure", "config")):
        return True
    if _settings(saved_config(first)) != _settings(saved_config(second)):
        return False
    ours = _reward_code(first)
    theirs = _reward_code(second)
    edited = any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())
    return same_validation_rows(first, second) and not edited


def same_validation_rows(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """By their content where both states know it, and otherwise by their files' names."""
    if _digests(first) and _digests(second):
        return bool(_digests(first)["rows"] == _digests(second)["rows"])
    return bool(first["measure"][1] == second["measure"][1])


def _settings(config: Config) -> dict[str, Any]:
    functions = config.reward.with_references(lambda reference: Path(reference).name)
    settings = config.model_dump(mode="json", include=_SETTINGS) | {"functions": functions}
    if config.algorithm.distills or config.run.best_metric == HELD_OUT_KL:
        settings["kl"] = config.model_dump(mode="json", include=_KL_SETTINGS)
    return settings


def _digests(state: Mapping[str, Any]) -> dict[str, Any]:
    return state["measure"][3] if len(state["measure"]) > 3 else {}


def _reward_code(state: Mapping[str, Any]) -> dict[str, str]:
    return dict((_digests(state) or state["identity"])["code"])
