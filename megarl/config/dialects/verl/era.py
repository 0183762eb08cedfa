"""Dates a verl command by its keys, because verl's defaults changed in March 2025."""

from dataclasses import dataclass

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import BATCH, MINI_BATCH

# The endings of keys that only one era or fork had.
_DEEPSCALER_KEYS = (".n_val", ".val_temperature")
_OLD_KEYS = (".fsdp_config.grad_offload", ".remove_previous_ckpt_in_save", *_DEEPSCALER_KEYS)
_NEW_KEYS = (
    ".use_kl_in_reward",
    ".clip_ratio_c",
    ".clip_ratio_low",
    ".clip_ratio_high",
    ".loss_agg_mode",
    ".norm_adv_by_std_in_grpo",
    ".layered_summon",
    ".loss_mode",
    ".rollout_is",
    ".lora_rank",
    ".staleness_threshold",
    ".py_executable",
    "model_engine",
    "distillation.enabled",
)
# Both eras have these, but old commands use them most. Two of them date a command.
_OLD_HINTS = (".val_batch_size", "micro_batch_size", ".kl_ctrl.kl_coef")


@dataclass(frozen=True)
class Era:
    """The version of verl that a command was written for."""

    old: bool  # before March 2025
    deepscaler: bool  # that fork has its own validation keys, and no KL in the reward


def find_era(keys: Ledger) -> Era:
    """Dates the command, and adds a warning that says which defaults apply and why."""
    is_old, reason = _date(keys)
    if is_old:
        keys.traps.append(
            f"Unsaid keys have verl's defaults of February 2025, as {reason}: entropy_coeff 0.001, "
            "no dual clip, overlong prompts dropped, KL in the reward unless it is in the loss."
        )
    else:
        keys.traps.append(
            f"Unsaid keys have verl's defaults since April 2025, as {reason}: entropy_coeff 0, "
            "dual clip 3, overlong prompts refused, no KL in the reward."
        )
    return Era(is_old, deepscaler=any(key.endswith(_DEEPSCALER_KEYS) for key in keys.given))


def _date(keys: Ledger) -> tuple[bool, str]:
    """Whether the command is old, and the evidence."""
    old_signs = [key for key in keys.original if key.endswith(_OLD_KEYS)]
    new_signs = [key for key in keys.original if key.endswith(_NEW_KEYS)]
    if not new_signs:
        if "trainer.val_before_train" in keys.added:
            old_signs.append("+trainer.val_before_train")
        if MINI_BATCH in keys.given and keys.count(MINI_BATCH, 256) > keys.count(BATCH, 1024):
            old_signs.append("a mini-batch larger than the batch")
    if old_signs:
        return True, f"{old_signs[0]} dates this command"
    if new_signs:
        return False, f"{new_signs[0]} dates this command"

    hints = []
    for ending in _OLD_HINTS:
        if any(key.endswith(ending) for key in keys.original):
            hints.append(ending.strip("."))
    if len(hints) > 1:
        return True, f"{' and '.join(hints)} suggest it, without proof"
    return False, "nothing dates this command"
