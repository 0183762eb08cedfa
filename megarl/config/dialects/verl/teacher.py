"""Translates verl's keys for distillation."""

import os

from megarl.config.dialects.ledger import Ledger

_LOSS = "distillation.distillation_loss."
_TEACHERS = "distillation.teacher_models."
_ONLY_TEACHER = "teacher_model"  # the entry that verl drops when there are others
_LOSSES = {
    "kl": "k1",
    "k1": "k1",
    "mse": "k2",
    "k2": "k2",
    "low_var_kl": "k3",
    "k3": "k3",
    "abs": "abs",
    "forward_kl_topk": "forward_kl",
}


def only_distils(keys: Ledger) -> bool:
    """Whether the teacher's term is the whole loss."""
    is_on = keys.get("distillation.enabled", False)
    return bool(is_on and not keys.get(_LOSS + "use_task_rewards", True))


def translate_teacher(keys: Ledger) -> None:
    """Call it once the task's own loss is translated, if it has one."""
    if not keys.get("distillation.enabled", False):
        keys.ignore_all({r"distillation\..*": "distillation is off"})
        return
    _teachers(keys)
    keys.mapped("distillation.enabled", "the settings under teacher")
    if only_distils(keys):
        keys.put("algorithm.name", "distill", _LOSS + "use_task_rewards")
        keys.ignore(_LOSS + "distillation_loss_coef", "without task rewards, the weight is 1")
    else:
        keys.copy(_LOSS + "distillation_loss_coef", "teacher.coef", 1.0)
        keys.mapped(_LOSS + "use_task_rewards", "the teacher's term is added to the task's loss")
    if keys.choose(_LOSS + "loss_mode", "teacher.loss", "k3", _LOSSES) == "forward_kl":
        keys.traps.append("verl cuts the forward KL to the top tokens. megarl takes all of them.")
    keys.copy(_LOSS + "loss_max_clamp", "teacher.max_loss", None, float)
    _placement(keys)
    keys.ignore_all(
        {
            _LOSS + r"(topk|log_prob_min_clamp|use_chunked_topk|chunked_topk\w*)": "it belongs to "
            "the KL over the top tokens, and megarl cuts nothing off",
            rf"distillation\.(nnodes|n_gpus_per_node|enable_resource_pool|num_workers)"
            rf"|{_TEACHERS}\w+\.(num_replicas|inference\..*)": "teachers share the trainer's GPUs",
        }
    )


def _teachers(keys: Ledger) -> None:
    named = {key.split(".")[2] for key in keys.undecided(rf"{_TEACHERS}\w+\..+")} - {_ONLY_TEACHER}
    if not named:
        path_key = f"{_TEACHERS}{_ONLY_TEACHER}.model_path"
        keys.put("teacher.path", _path(keys, path_key), path_key)
        unused = rf"distillation\.teacher_key|{_TEACHERS}{_ONLY_TEACHER}\.key"
        keys.ignore_all({unused: "one teacher takes every row"})
        return
    by_source = {}
    for name in sorted(named):
        source_key = f"{_TEACHERS}{name}.key"
        path_key = f"{_TEACHERS}{name}.model_path"
        source = keys.get(source_key, kind=str)
        if source is None:
            keys.refuse(source_key, "each of several teachers needs one")
        by_source[source or ""] = _path(keys, path_key)
        for key in (source_key, path_key):
            keys.mapped(key, f"teacher.by_source, for {source}")
    keys.put("teacher.by_source", by_source)
    keys.ignore_all({rf"{_TEACHERS}{_ONLY_TEACHER}\..*": "the named teachers replace it"})
    column = keys.settings.get("data.source_key", "data_source")
    keys.require(r"distillation\.teacher_key", column, "choice of teacher but by the data source")


def _path(keys: Ledger, key: str) -> str:
    path = keys.get(key, "")
    if not path and not keys.unknowns:
        keys.refuse(key, "distillation needs it")
    return os.path.expanduser(path)


def _placement(keys: Ledger) -> None:
    """Whether the teacher's term is differentiated, or is an advantage in a PPO loss."""
    key = _LOSS + "use_policy_gradient"
    is_advantage = keys.get(key, False)
    keys.put("teacher.placement", "advantage" if is_advantage else "loss", key)
    if not is_advantage:
        keys.ignore_all({_LOSS + r"(policy_loss_mode|clip_ratio\w*)": f"{key} is off"})
        return
    keys.require(_LOSS + "policy_loss_mode", "vanilla", "loss but PPO's for a teacher's advantage")
    keys.ignore(_LOSS + "clip_ratio", "clip_ratio_low and clip_ratio_high replace it")
    for side in ("low", "high"):
        clip_key = f"{_LOSS}clip_ratio_{side}"
        clip = keys.get(clip_key, 0.2)
        if keys.settings.get(f"algorithm.clip_{side}", clip) != clip:
            keys.refuse(clip_key, "megarl clips the task's loss and the teacher's alike")
        keys.put(f"algorithm.clip_{side}", clip, clip_key)
    keys.settings.setdefault("algorithm.dual_clip", 3.0)
