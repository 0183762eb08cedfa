"""Translates verl's keys for an optimizer, whose names and defaults differ by back end."""

import math

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import ACTOR
from megarl.config.dialects.verl.placement import schedule_steps_per_sync

SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_USUAL_SCHEDULES = {"veomni": "cosine", "automodel": "cosine", "torchtitan": "linear"}


def translate_optimizer(keys: Ledger, owner: str, section: str, default_lr: float) -> None:
    """Translates the optimizer whose keys start with `owner` into `section`."""
    prefix = owner + "optim."
    if _back_end(keys) == "automodel":
        default_lr = 1e-5
    lr = keys.copy(prefix + "lr", f"{section}.lr", default_lr)
    keys.copy(prefix + "weight_decay", f"{section}.weight_decay", 0.01)
    clip_key = keys.spelling(owner + "grad_clip", prefix + "clip_grad", prefix + "grad_clip")
    keys.copy(clip_key, f"{section}.grad_clip", 1.0)
    eps_names = ("eps", "override_optimizer_config.eps", "override_optimizer_config.adam_eps")
    eps_key = keys.spelling(*(prefix + name for name in eps_names))
    if eps_key in keys.given:
        keys.copy(eps_key, f"{section}.eps", 1e-8)

    betas = keys.get(prefix + "betas", [0.9, 0.999])
    if len(betas) != 2:
        keys.refuse(prefix + "betas", "AdamW takes two")
    for name, beta in zip(("beta1", "beta2"), betas, strict=False):
        keys.put(f"{section}.{name}", beta, prefix + "betas")

    _warm_up(keys, prefix, section)
    _decay(keys, prefix, section, lr)


def _warm_up(keys: Ledger, prefix: str, section: str) -> None:
    steps_key = prefix + "lr_warmup_steps"
    ratio_key = prefix + "lr_warmup_steps_ratio"
    steps = keys.get(steps_key, -1)
    if steps > 0:
        steps = math.ceil(steps / schedule_steps_per_sync(keys))
        keys.put(f"{section}.warmup_steps", steps, steps_key)
        keys.ignore(ratio_key, "lr_warmup_steps takes its place")
        if _back_end(keys) == "veomni":
            keys.traps.append(f"verl's VeOmni back end ignores {steps_key}. megarl honours it.")
    else:
        keys.put(f"{section}.warmup_ratio", keys.get(ratio_key, 0.0), ratio_key, steps_key)


def _decay(keys: Ledger, prefix: str, section: str, lr: float) -> None:
    names = ("warmup_style", "lr_scheduler_type", "lr_decay_style", "decay_type")
    schedule_key = keys.spelling(*(prefix + name for name in names))
    usual = _USUAL_SCHEDULES.get(_back_end(keys), "constant")
    schedule = keys.choose(schedule_key, f"{section}.schedule", usual, SCHEDULES)

    floor_key = keys.spelling(prefix + "min_lr", prefix + "lr_min")
    if floor_key in keys.given and lr:
        keys.put(f"{section}.min_lr_ratio", keys.get(floor_key, 0.0) / lr, floor_key)
        keys.ignore(prefix + "min_lr_ratio", f"{floor_key} takes its place")
    else:
        ratio_key = keys.spelling(prefix + "min_lr_ratio", prefix + "min_lr_factor")
        usual_floor = 0.01 if _back_end(keys) == "automodel" else 0.0
        keys.copy(ratio_key, f"{section}.min_lr_ratio", usual_floor)

    length_key = prefix + "lr_decay_steps"
    if schedule == "constant" and not keys.settings.get(f"{section}.warmup_ratio"):
        keys.ignore(length_key, "the rate is constant")
    steps = keys.get("trainer.total_training_steps", kind=int)
    keys.require(length_key, steps, "schedule of another length than the run")


def _back_end(keys: Ledger) -> str:
    """The library that would train in verl."""
    for key in ("model_engine", ACTOR + "strategy", "optim", "engine"):
        if key in keys.given:
            return str(keys.get(key, ""))
    return ""
