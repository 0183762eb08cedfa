"""The function that a setting names, ours or a user's, with the keywords that it asks for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.algorithms import advantages, losses
from megarl.config.algorithm import Algorithm
from megarl.config.functions import is_users, load_function
from megarl.errors import InputError, did_you_mean

# These reach a parameter that has a default too. Later keywords don't, or they would change the
# meaning of a user's function that happens to have their name.
_OVERRIDING = (
    "rewards", "groups", "lengths", "token_rewards", "values", "gamma", "lam", "whiten",
    "logprobs", "old_logprobs", "advantages", "entropy", "sequence_log_ratio", "clip_low",
    "clip_high", "dual_clip",
)  # fmt: skip


@dataclass(frozen=True)
class Choice:
    """An advantage estimator or a loss. A call passes on only the keywords that it wants."""

    setting: str  # as in algorithm.loss=ppo
    function: Callable[..., Any]
    wants: tuple[str, ...]

    def __call__(self, **offered: Any) -> Any:
        return self.function(**{name: offered[name] for name in self.wants})


def choose_advantage(algorithm: Algorithm) -> Choice | None:
    """The algorithm's estimator, or None if it learns from no reward."""
    if not algorithm.has_advantages:
        return None
    choice = _choose("algorithm.advantage", algorithm.advantage_name, advantages.ADVANTAGES)
    by_token = "token_rewards" in choice.wants
    _check(choice, advantages.OF_TOKENS if by_token else advantages.OF_RESPONSES)
    if "values" in choice.wants and not algorithm.has_critic:
        raise InputError(f"{choice.setting} takes values, so it needs algorithm.name=ppo.")
    if "greedy_rewards" in choice.wants and not algorithm.has_greedy_baseline:
        raise InputError(f"{choice.setting} takes greedy_rewards, which only remax has.")
    return choice


def choose_loss(algorithm: Algorithm) -> Choice:
    """The algorithm's loss of a token."""
    if algorithm.supervised:
        return Choice("algorithm.name=sft", losses.likelihood, ("logprobs",))
    if algorithm.distills:
        return Choice("algorithm.name=distill", losses.nothing, ("logprobs",))
    choice = _choose("algorithm.loss", algorithm.loss_name, losses.LOSSES)
    _check(choice, losses.KEYWORDS)
    return choice


def _choose(key: str, name: str, known: Mapping[str, Callable[..., Any]]) -> Choice:
    if name not in known and not is_users(name):
        raise InputError(
            f"{key} is {name}, but must be file.py:name or one of {', '.join(known)}."
            + did_you_mean(name, known)
        )
    function = known.get(name) or load_function(name, key)
    wants = []
    for parameter in inspect.signature(function).parameters.values():
        has_default = parameter.default is not parameter.empty
        is_required = not has_default and parameter.kind is not parameter.VAR_KEYWORD
        if parameter.name in _OVERRIDING or is_required:
            wants.append(parameter.name)
    return Choice(f"{key}={name}", function, tuple(wants))


def _check(choice: Choice, offered: Sequence[str]) -> None:
    for name in choice.wants:
        if name not in offered:
            raise InputError(
                f"{choice.setting} takes {name}, but can only have {', '.join(offered)}."
            )
