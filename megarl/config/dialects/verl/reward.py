"""Translates verl's keys for rewards: a function, a reward model and the length penalty."""

import os

from megarl.config.dialects.ledger import Ledger

_MANAGERS = ("naive", "prime", "dapo", "gdpo", "batch")
_OVERLONG_BUFFERS = (  # where verl has kept these keys over time
    "reward.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.overlong_buffer.",
    "custom_reward_function.overlong_buffer.",
)


def translate_reward(keys: Ledger) -> None:
    _reward_function(keys)
    _reward_model(keys)
    _overlong_penalty(keys, _reward_manager(keys))


def _reward_function(keys: Ledger) -> None:
    path_key = keys.spelling("reward.custom_reward_function.path", "custom_reward_function.path")
    prefix = path_key.removesuffix("path")
    file = keys.get(path_key, kind=str)
    if file:
        name = keys.get(prefix + "name", "compute_score")
        keys.put("reward.function", f"{file}:{name}", path_key, prefix + "name")
        keys.copy_mapping(prefix + "reward_kwargs", "reward.kwargs")
    unused = r"(reward\.)?custom_reward_function\.(path|name|reward_kwargs.*)"
    keys.ignore_all({unused: "no function's path is given beside it"})


def _reward_model(keys: Ledger) -> None:
    enable_key = keys.spelling("reward.reward_model.enable", "reward_model.enable")
    path_key = keys.spelling("reward.reward_model.model_path", "reward_model.model.path")
    own_keys = r"(reward\.)?reward_model\."
    engine_keys = own_keys + (
        r"(rollout\..*|enable_resource_pool|nnodes|n_gpus_per_node|strategy|use_reward_loop"
        r"|\w*(micro_batch|dynamic_bsz|token_len|parallel_size)\w*|megatron\..*"
        r"|model\.(fsdp_config\..*|use_\w+|input_tokenizer))"
    )
    if not keys.get(enable_key, False):
        unused = f"{enable_key}|{path_key}|{own_keys}model\\..*|{engine_keys}"
        keys.ignore_all({unused: "no reward model is in use"})
        return
    path = keys.get(path_key, kind=str)
    if not path:
        keys.refuse(enable_key, f"it needs {path_key}")
    if "reward.function" in keys.settings:
        why = "megarl serves no model for a reward function to call. See builtin:judge"
        keys.refuse(enable_key, why)
    keys.put("reward.model.path", os.path.expanduser(path or ""), enable_key, path_key)
    keys.put("reward.model.label", -1)
    keys.ignore_all({engine_keys: "the reward model shares the trainer's GPUs"})


def _reward_manager(keys: Ledger) -> str:
    """Checks verl's reward manager, and returns its name."""
    key = keys.spelling("reward.reward_manager.name", "reward_model.reward_manager")
    # Only DAPO's own program has an overlong buffer by default.
    manager: str = keys.get(key, "dapo")
    if manager not in _MANAGERS:
        keys.refuse(key, f"megarl calls rewards only as these do: {', '.join(_MANAGERS)}")
    if manager == "gdpo":
        keys.put("reward.extra_info", {"experiment_name": keys.settings["run.name"] or ""}, key)
    if manager == "batch":
        keys.ignore(key, "a function that takes solution_strs gets one prompt's group at a time")
        return manager
    keys.ignore(key, "megarl always scores in parallel, and the response alone")
    return manager


def _overlong_penalty(keys: Ledger, manager: str) -> None:
    def buffer_key(name: str) -> str:
        return keys.spelling(*(prefix + name for prefix in _OVERLONG_BUFFERS))

    enable_key = buffer_key("enable")
    length_key = buffer_key("len")
    factor_key = buffer_key("penalty_factor")
    if keys.get(enable_key, False) and manager == "dapo":
        keys.put("reward.overlong_tokens", keys.get(length_key, 0), enable_key, length_key)
        keys.copy(factor_key, "reward.overlong_penalty", 0.0)
        limit = keys.settings["rollout.max_response_tokens"]
        keys.require(r".*\.max_resp_len", limit, "overlong limit but the response limit")
    unused = "the overlong penalty is off, or the reward manager is not dapo"
    for prefix in _OVERLONG_BUFFERS:
        keys.ignore_all({prefix + "(enable|len|penalty_factor)": unused})
        keys.ignore_all({prefix + "log": "it only logs"})
    keys.ignore_all({r".*\.max_resp_len": unused})
