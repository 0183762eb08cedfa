"""Translates verl's rollout correction: the old policy, importance weights and rejection."""

from typing import get_args

from megarl.config.corrections import Criterion, Limit
from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import ACTOR

_PREFIX = "algorithm.rollout_correction."
_LOSS_PREFIX = ACTOR + "policy_loss.rollout_correction."  # the bypass_mode loss reads these
_OLD_CAP = ACTOR + "tis_imp_ratio_cap"
_IMPORTANCE_KEYS = rf"({_PREFIX}|{_LOSS_PREFIX})rollout_is\w*|{_OLD_CAP}"


def translate_corrections(keys: Ledger, usually_bypasses: bool) -> None:
    """`usually_bypasses`: this trainer's default is to take the engine as the old policy."""
    weighs = True
    loss_key = _key(keys, "loss_type")
    if _bypasses(keys, usually_bypasses):
        losses = {"ppo_clip": keys.settings["algorithm.loss"], "reinforce": "reinforce"}
        weighs = keys.choose(loss_key, "algorithm.loss", "ppo_clip", losses) == "reinforce"
    keys.ignore(loss_key, "only bypass_mode uses it")
    if weighs:
        _importance(keys)
    else:
        why = "with bypass_mode, the clipped ratio is the weight, and verl only logs these"
        keys.ignore_all({_IMPORTANCE_KEYS: why})
    _rejection(keys)
    keys.ignore(_LOSS_PREFIX + "bypass_mode", f"verl reads {_PREFIX}bypass_mode")
    if not _names_bypass_loss(keys):
        keys.ignore_all({_LOSS_PREFIX + ".*": "only policy_loss.loss_mode=bypass_mode reads it"})


def refuse_truncated(keys: Ledger, key: str) -> None:
    """Refuses `key` under top_p or top_k: its importance weights need the whole distribution."""
    if _is_truncated(keys):
        keys.refuse(key, "megarl has no importance weights under top_p or top_k")


def _names_bypass_loss(keys: Ledger) -> bool:
    return bool(keys.get(ACTOR + "policy_loss.loss_mode", "") == "bypass_mode")


def _key(keys: Ledger, name: str) -> str:
    """The key of one setting of the correction."""
    if _names_bypass_loss(keys) and _LOSS_PREFIX + name in keys.given:
        return keys.spelling(_LOSS_PREFIX + name, _PREFIX + name)
    return _PREFIX + name


def _is_truncated(keys: Ledger) -> bool:
    return bool(keys.settings["rollout.top_p"] < 1 or keys.settings["rollout.top_k"])


def _bypasses(keys: Ledger, usually: bool) -> bool:
    """Whether the engine's log-probs are the old policy's."""
    key = keys.spelling(_PREFIX + "bypass_mode", ACTOR + "use_rollout_log_probs")
    if usually and key not in keys.given:
        if "algorithm.importance.level" in keys.given:  # megarl's own setting wins
            return False
        if _is_truncated(keys):
            keys.traps.append(
                "verl takes the engine's log-probs as the old policy's, though top_p or top_k "
                "renormalise them. This run takes the trainer's."
            )
            return False
    bypasses: bool = keys.get(key, usually or _names_bypass_loss(keys))
    if bypasses:
        keys.put("algorithm.old_logprobs", "engine", key)
        refuse_truncated(keys, key)
    elif key in keys.given:
        keys.put("algorithm.old_logprobs", "trainer", key)
    return bypasses


def _importance(keys: Ledger) -> None:
    level_key = _key(keys, "rollout_is")
    if keys.get(level_key, kind=str):
        levels = {"token": "token", "sequence": "sequence"}
        keys.choose(level_key, "algorithm.importance.level", "token", levels)
        _weight_limits(keys, _key(keys, "rollout_is_threshold"))
        keys.copy(_key(keys, "rollout_is_batch_normalize"), "algorithm.importance.normalize", False)
        refuse_truncated(keys, level_key)
    elif keys.get(_OLD_CAP, -1.0) > 0:
        keys.put("algorithm.importance.level", "token", _OLD_CAP)
        keys.copy(_OLD_CAP, "algorithm.importance.cap", -1.0)
        refuse_truncated(keys, _OLD_CAP)
    keys.ignore_all({_IMPORTANCE_KEYS: "importance sampling is off, or set elsewhere"})


def _weight_limits(keys: Ledger, key: str) -> None:
    """One number caps the weights. Outside a range, they are 0."""
    limit = _limit(keys, key, keys.get(key, "2.0"))
    if isinstance(limit, list):
        keys.put("algorithm.importance.floor", limit[0], key)
        keys.put("algorithm.importance.cap", limit[1], key)
        keys.put("algorithm.importance.above_cap", "drop", key)
    else:
        keys.put("algorithm.importance.cap", limit, key)


def _rejection(keys: Ledger) -> None:
    key = _key(keys, "rollout_rs")
    limits_key = _key(keys, "rollout_rs_threshold")
    names = list(dict.fromkeys(_items(keys.get(key, ""))))
    if not names:
        keys.ignore_all({f"{key}|{limits_key}": "rejection is off"})
        return
    limits = [_limit(keys, limits_key, text) for text in _items(keys.get(limits_key, ""))]
    if len(limits) == 1:
        limits *= len(names)
    if not set(names) <= set(get_args(Criterion)):
        keys.refuse(key, f"megarl has {', '.join(get_args(Criterion))}")
    elif len(limits) != len(names):
        keys.refuse(limits_key, f"it needs one limit, or one for each of {key}")
    else:
        keys.put("algorithm.rejection", dict(zip(names, limits, strict=True)), key)
        refuse_truncated(keys, key)
    keys.mapped(limits_key, "the limits in algorithm.rejection")
    keys.mapped(key, "algorithm.rejection")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _limit(keys: Ledger, key: str, text: str) -> Limit:
    """A number, or a range that is written LOW_HIGH."""
    try:
        numbers = [float(part) for part in text.split("_", 1)]
    except ValueError:
        keys.refuse(key, f"{text} is neither a number nor LOW_HIGH")
        return 1.0
    return numbers if len(numbers) > 1 else numbers[0]
