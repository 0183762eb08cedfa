"""The built-in rewards. Each is known by a data source that has it, and most by a name too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megarl.builtin import tasks
from megarl.config.functions import BUILTIN, is_users
from megarl.config.judge import JUDGE
from megarl.config.reward import Reward
from megarl.config.reward_model import REWARD_MODEL
from megarl.data.row import Row
from megarl.errors import InputError, did_you_mean
from megarl.rewards import code
from megarl.rewards import math as answers
from megarl.rewards.thinking import after_thinking

# What may follow `builtin:`, and a source with that rule. A name wins over a source like it.
NAMES = {
    "math": "default",
    "math_boxed": "lighteval/MATH",
    "math_hashes": "openai/gsm8k",
    "math_dapo": "math_dapo",
    "math_last_number": "math_last_number",
    "math_thinking": "",
    "code": "areal/code",
    "code_partial": "apps",
    "code_r1": "code",
    "parity": "parity",
    "add": "add",
}
_SOURCES = (*answers.RULES, *tasks.REWARDS, *code.SOURCES)


def scored_as(reference: str | None, source: str) -> str | None:
    """The source whose rule a reference means for this one's rows. None, if it means no rule."""
    if reference is None:
        return source
    if is_users(reference) or reference in (JUDGE, REWARD_MODEL):
        return None
    name = reference.removeprefix(BUILTIN)
    return NAMES.get(name, name)


def rules_for(settings: Reward, source: str) -> list[str]:
    """The sources whose built-in rules take part in scoring this one's rows."""
    rules = (scored_as(part.reference, source) for part in settings.parts_for(source))
    return [rule for rule in rules if rule is not None]


def has_reward(settings: Reward, row: Row) -> bool:
    """Whether a setting names a reward for the row, or it has an answer for a built-in one."""
    is_named = any(part.reference for part in settings.parts_for(row.data_source))
    return is_named or (_is_source(row.data_source) and row.ground_truth is not None)


def math_rule(reference: str | None, source: str) -> answers.Rule | None:
    """The rule for this source's rows, if the reference is a built-in math reward."""
    rule_source = scored_as(reference, source)
    return None if rule_source is None else answers.rule_for(rule_source)


def check_name(reference: str, key: str) -> None:
    """Refuses a reference that is neither a user's nor a built-in's. `key` is the setting."""
    name = reference.removeprefix(BUILTIN)
    is_model = reference in (JUDGE, REWARD_MODEL)
    is_known = name in NAMES or is_model or (name != "" and _is_source(name))
    if is_users(reference) or (reference.startswith(BUILTIN) and is_known):
        return
    references = [BUILTIN + known for known in (*NAMES, *_SOURCES) if known]
    hint = did_you_mean(BUILTIN + name, [*references, JUDGE, REWARD_MODEL])
    raise InputError(
        f"{key}: {reference} is no reward.{hint} Write file.py:name, package.module:name, or "
        f"{BUILTIN}NAME with one of {', '.join(NAMES)}."
    )


def check_row(row: Row, source: str) -> None:
    """Refuses a row that the reward of `source` can't score."""
    if not _is_source(source):
        raise InputError(
            f"{row.where}: no built-in reward for data_source {source!r}."
            f"{did_you_mean(source, _SOURCES)} Choose a reward for every row, as in "
            f"reward.function={BUILTIN}math, or for this source, as in "
            f"reward.sources.SOURCE={BUILTIN}math. Either takes file.py:name, or {BUILTIN}NAME "
            f"with one of {', '.join(NAMES)}."
        )
    if row.ground_truth is None:
        raise InputError(
            f'{row.where} has no "answer". Add one, or set reward.function=file.py:name.'
        )
    if source in code.SOURCES:
        code.check(replace(row, data_source=source))
    elif answers.rule_for(source):
        try:
            answers.accepted(row.ground_truth)
        except TypeError as error:
            raise InputError(
                f"{row.where}: the answer {error}. Correct it, or set reward.function."
            ) from None


def score(
    row: Row, response: str, source: str, settings: Reward, before_algebra: Callable[[], None]
) -> Any:
    """Scores by the reward of `source`. It reads the whole turn, which a prompt may begin."""
    turn = row.opening + response
    if source in tasks.REWARDS:
        reply = after_thinking(turn)
        if reply != turn:
            reply = reply.lstrip()  # templates put blank lines after the thinking
        return tasks.REWARDS[source](reply, row.ground_truth)
    if source in code.SOURCES:
        return code.score(replace(row, data_source=source), turn, settings.sandbox)
    rule = answers.rule_for(source)
    if rule is None:
        raise LookupError(f"no built-in reward for data_source {source!r}")
    answer = rule.extract(turn)
    if answer is None:
        return {"score": rule.wrong, "acc": False, "format": False}
    right = answers.matches(answer, row.ground_truth, before_algebra)
    value = 1.0 if right else rule.wrong + settings.format_score
    has_thought = turn.startswith("<think>") and "</think>" in turn
    value = (1 - rule.thinking_share) * value + rule.thinking_share * has_thought
    return {"score": value, "acc": right, "format": True}


def _is_source(source: str) -> bool:
    return source in _SOURCES or answers.rule_for(source) is not None
