"""Translates verl's keys for FP8."""

import re

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import ROLLOUT


def translate_fp8_rollouts(keys: Ledger) -> None:
    """Call this once the corrections and the placement are translated."""
    key = ROLLOUT + "quantization"
    if keys.get(key, kind=str) != "fp8":
        return
    keys.put("rollout.fp8", True, key, why="with a scale for each row, and not for each block")
    level = "algorithm.importance.level"
    if keys.settings.setdefault(level, "none") != "none" or level in keys.given:
        return
    if keys.settings.get("algorithm.old_logprobs") != "engine":
        keys.traps.append(
            "verl doesn't correct for sampling in FP8 unless asked, and neither will this run. "
            f"For megarl's default, add {level}=token."
        )


def translate_fp8_training(keys: Ledger, prefix: str) -> None:
    """`prefix` is that of the actor's Megatron keys."""
    key = prefix + "override_transformer_config.fp8"
    options = r".*\.(override_transformer_config\.fp8_\w+|fp8_param_gather|optim.*\.fp8_recipe)"
    if not keys.get(key, kind=str):
        keys.ignore_all({options: "FP8 training is off"})
        return
    keys.choose(key, "model.fp8", "hybrid", {"hybrid": True, "e4m3": True})
    keys.require(re.escape(key) + r"_\w+_attention", False, "attention in FP8")
    keys.require(re.escape(key) + "_wgrad", True, "weight gradients outside FP8")
    keys.ignore_all({options: "megarl has one FP8 recipe"})
    keys.ignore(key.replace(".actor.", ".ref."), "the reference computes as the actor does")
    keys.traps.append(
        "megarl's FP8 training has one recipe: the hybrid format, with a scale for each tensor. "
        "Routed experts stay in bfloat16."
    )
