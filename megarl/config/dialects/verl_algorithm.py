"""verl's keys that decide the gradient. Defaults are verl's, of the command's era."""

import math
from dataclasses import dataclass

from megarl.config.dialects.ledger import Ledger

ACTOR, ROLLOUT = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout."
BATCH, MINI = "data.train_batch_size", ACTOR + "ppo_mini_batch_size"
_FORK_KEYS = (".n_val", ".val_temperature")
_OLD_KEYS = (".fsdp_config.grad_offload", ".remove_previous_ckpt_in_save", *_FORK_KEYS)
_NEW_KEYS = (
    ".use_kl_in_reward", ".clip_ratio_c", ".clip_ratio_low", ".clip_ratio_high", ".loss_agg_mode",
    ".norm_adv_by_std_in_grpo", ".layered_summon", ".loss_mode", ".rollout_is",
)  # fmt: skip
_HINTS = (".val_batch_size", "micro_batch_size", ".kl_ctrl.kl_coef")
_NAMES = {
    "gae": "ppo", "grpo": "grpo", "rloo": "rloo", "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}  # fmt: skip
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}


@dataclass(frozen=True)
class Era:
    old: bool  # before March 2025
    deepscaler: bool  # that fork has its own validation keys, and no KL in the reward


def find_era(keys: Ledger) -> Era:
    old, new = ([k for k in keys.original if k.endswith(ends)] for ends in (_OLD_KEYS, _NEW_KEYS))
    old += ["+trainer.val_before_train"] * ("trainer.val_before_train" in keys.added and not new)
    if not new and MINI in keys.given and keys.count(MINI, 256) > keys.count(BATCH, 1024):
        old.append("a mini-batch larger than the batch")
    hints = [end.strip(".") for end in _HINTS if any(k.endswith(end) for k in keys.original)]
    is_old = bool(old) or (not new and len(hints) > 1)
    reason = "nothing dates this command"
    if old or new:
        reason = f"{(old or new)[0]} dates this command"
    elif is_old:
        reason = f"{' and '.join(hints)} suggest it, without proof"
    keys.traps.append(
        f"Unsaid keys have verl's defaults of February 2025, as {reason}: entropy_coeff 0.001, "
        "no dual clip, overlong prompts dropped, KL in the reward unless it is in the loss."
        if is_old
        else f"Unsaid keys have verl's defaults since April 2025, as {reason}: entropy_coeff 0, "
        "dual clip 3, overlong prompts refused, no KL in the reward."
    )
    return Era(is_old, any(key.endswith(_FORK_KEYS) for key in keys.given))


def translate_algorithm(keys: Ledger, era: Era) -> None:
    batch = keys.put("rollout.prompts_per_step", keys.count(BATCH, 1024), BATCH)
    group = keys.put("rollout.samples_per_prompt", keys.count(ROLLOUT + "n", 1), ROLLOUT + "n")
    name = _advantage(keys, group)
    _updates(keys, era, batch)
    _loss(keys, era)
    _kl(keys, era)
    _importance(keys)
    _dynamic_sampling(keys, batch)
    _optimizer(keys, ACTOR, "optimizer", 1e-6)
    if name == "ppo":
        _critic(keys, era, batch, group)
    elif keys.get("trainer.critic_warmup", 0) > 1:
        keys.refuse("trainer.critic_warmup", "with no critic, its steps would train nothing")
    unused = "only algorithm.adv_estimator=gae has a critic"
    keys.ignore_all({r"critic\..*|trainer\.critic_warmup": unused} if name != "ppo" else {})


def _advantage(keys: Ledger, group: int) -> str:
    key, by_std = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    name: str = keys.choose(key, "algorithm.name", "gae", _NAMES)
    if key not in keys.given:
        keys.traps.append(
            f"No {key} is given, so verl's default, gae, trains a critic as large as the actor."
            + f" With {group} responses a prompt, {key}=grpo may be what was meant." * (group > 1)
        )
    if name == "grpo":
        name = keys.put("algorithm.name", name if keys.get(by_std, True) else "dr_grpo", by_std)
    if group == 1 and name in ("grpo", "dr_grpo", "rloo"):
        keys.put("algorithm.advantage", "reward", key, why="groups of one")
        keys.traps.append(
            f"{name.upper()} with groups of one has no baseline: the advantage is the raw reward. "
            f"Set {ROLLOUT}n above 1 to compare responses."
        )
    for factor, users in {"gamma": ("ppo", "reinforce_pp"), "lam": ("ppo",)}.items():
        if name in users:
            keys.copy(f"algorithm.{factor}", f"algorithm.{factor}", 1.0)
    keys.ignore_all({rf"algorithm\.(gamma|lam)|{by_std}": f"{name} doesn't use it"})
    return name


def _updates(keys: Ledger, era: Era, batch: int) -> None:
    mini = keys.count(MINI, 256)
    keys.put("algorithm.prompts_per_update", mini if mini < batch else None, MINI)
    if mini > batch:
        keys.traps.append(
            f"The mini-batch ({mini} prompts) is larger than the batch ({batch}), so a step is one "
            f"update. Early verl also shrank its gradient to 1/{mini / batch:g}, and later verl "
            "refuses this. megarl doesn't shrink it: expect a larger actor/grad_norm."
        )
    if keys.copy(ACTOR + "ppo_epochs", "algorithm.epochs", 1) > 1 and era.old:
        keys.traps.append("Early verl's FSDP actor ignored ppo_epochs. megarl honours it.")
    if mini < batch and keys.get(ACTOR + "shuffle", False):
        keys.refuse(ACTOR + "shuffle", "megarl's updates take whole groups, in the prompts' order")
    keys.ignore(ACTOR + "shuffle", "it is off, or a step is one update")


def _loss(keys: Ledger, era: Era) -> None:
    losses = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
    loss = keys.choose(ACTOR + "policy_loss.loss_mode", "algorithm.loss", "vanilla", losses)
    both = ACTOR + "clip_ratio"
    for side in ("low", "high"):
        key = both if era.old and f"{both}_{side}" not in keys.given else f"{both}_{side}"
        keys.copy(key, f"algorithm.clip_{side}", 0.2)
    keys.ignore(both, "clip_ratio_low and clip_ratio_high, with defaults of their own, replace it")
    if not era.old and keys.get(both, 0.2) != 0.2 and f"{both}_low" not in keys.given:
        keys.traps.append(f"{both} alone does nothing in verl. Set its _low and _high forms.")
    if loss == "ppo":
        keys.copy(both + "_c", "algorithm.dual_clip", None if era.old else 3.0, float)
    keys.ignore(both + "_c", f"{loss} has no dual clip")

    key, factor = ACTOR + "loss_agg_mode", ACTOR + "loss_scale_factor"
    if loss == "gspo":
        keys.ignore(key, "gspo always takes seq-mean-token-mean")
        mode = keys.put("algorithm.loss_aggregation", "seq_mean_token_mean")
    else:
        modes = {mode: mode.replace("-", "_") for mode in _MODES}
        mode = keys.choose(key, "algorithm.loss_aggregation", "token-mean", modes)
    if mode == "seq_mean_token_sum_norm":
        keys.copy(factor, "algorithm.loss_norm_tokens", None, int)
    keys.ignore(factor, "only seq-mean-token-sum-norm uses it")
    one_a_pass = keys.given.get(ACTOR + "ppo_micro_batch_size_per_gpu") == "1"
    if mode == "token_mean" and one_a_pass and not keys.get(ACTOR + "use_dynamic_bsz", False):
        keys.traps.append(
            "In 2025 verl took the token mean inside each pass, so a micro-batch of 1 weighed all "
            f"responses alike. megarl weighs all tokens alike. For that old weighting, add "
            f"{key}=seq-mean-token-mean."
        )
    keys.copy(ACTOR + "entropy_coeff", "algorithm.entropy_coef", 0.001 if era.old else 0.0)


def _kl(keys: Ledger, era: Era) -> None:
    loss, reward, control = (
        ACTOR + "use_kl_loss",
        "algorithm.use_kl_in_reward",
        "algorithm.kl_ctrl.",
    )
    use_loss = keys.get(loss, False)
    in_loss = use_loss and keys.get(ACTOR + "kl_loss_coef", 0.001)
    in_reward = keys.get(reward, era.old and not use_loss and not era.deepscaler)
    in_reward = in_reward and keys.get(control + "kl_coef", 0.001)
    if in_loss and in_reward:
        keys.refuse(reward, "megarl has one KL term, in the loss or in the reward. Turn one off")
    if in_loss:
        keys.put("algorithm.kl.coef", in_loss, ACTOR + "kl_loss_coef")
        keys.choose(ACTOR + "kl_loss_type", "algorithm.kl.estimator", "low_var_kl", _ESTIMATORS)
        keys.put("algorithm.kl.placement", "loss", loss, reward)
    elif in_reward:
        keys.put("algorithm.kl.coef", in_reward, control + "kl_coef")
        keys.choose("algorithm.kl_penalty", "algorithm.kl.estimator", "kl", _ESTIMATORS)
        keys.put("algorithm.kl.placement", "reward", loss, reward)
        targets = {"fixed": None, "adaptive": keys.get(control + "target_kl", 0.1)}
        if target := keys.choose(control + "type", "algorithm.kl.target", "fixed", targets):
            keys.put("algorithm.kl.target", target, control + "target_kl")
            keys.copy(control + "horizon", "algorithm.kl.horizon", 10000)
        keys.ignore_all({control + "(target_kl|horizon)": "only an adaptive weight uses it"})
    else:
        keys.put("algorithm.kl.coef", 0.0, loss, reward, why="no reference is loaded")
    keys.ignore_all(
        {
            ACTOR + "kl_loss_(coef|type)": "there is no KL term in the loss",
            r"algorithm\.kl_(penalty|ctrl\.(type|kl_coef|target_kl|horizon))": "it belongs to "
            "the KL term of the reward, which is off",
        }
    )


def _importance(keys: Ledger) -> None:
    level, early = "algorithm.rollout_correction.rollout_is", ACTOR + "tis_imp_ratio_cap"
    if keys.get(level, kind=str):
        levels = {"token": "token", "sequence": "sequence"}
        keys.choose(level, "algorithm.importance.level", "token", levels)
        keys.copy(level + "_threshold", "algorithm.importance.cap", 2.0)
    elif (cap := keys.get(early, -1.0)) > 0:
        keys.put("algorithm.importance.level", "token", level := early)
        keys.put("algorithm.importance.cap", cap, early)
    else:
        keys.ignore_all({f"{level}(_threshold)?|{early}": "importance sampling is off"})
        return
    refuse_truncated(keys, level)


def refuse_truncated(keys: Ledger, key: str) -> None:
    """`key` asks for importance weights, which need the engine's whole distribution."""
    if keys.settings["rollout.top_p"] < 1 or keys.settings["rollout.top_k"]:
        keys.refuse(key, "megarl has no importance weights under top_p or top_k")


def _dynamic_sampling(keys: Ledger, batch: int) -> None:
    group, target = "algorithm.filter_groups.", "algorithm.dynamic_sampling."
    size, rounds = "data.gen_batch_size", group + "max_num_gen_batches"
    if not keys.get(group + "enable", False):
        if keys.get(size, batch) != batch:
            keys.refuse(size, f"without {group}enable, it must equal {BATCH}")
        keys.ignore_all({f"{group}.*|{size}": "dynamic sampling is off"})
        return
    metric = keys.get(group + "metric", kind=str)
    if metric is None:
        keys.refuse(group + "enable", f"it needs {group}metric, such as acc")
    if metric == "seq_final_reward" and keys.settings.get("algorithm.kl.placement") == "reward":
        keys.refuse(group + "metric", "megarl filters groups before the KL penalty. Use seq_reward")
    metric = "reward" if metric in ("seq_reward", "seq_final_reward") else metric
    keys.put(target + "metric", metric, group + "enable", group + "metric")
    keys.copy(size, target + "prompts_per_round", batch)
    keys.put(target + "max_rounds", max(keys.get(rounds, 0), 0) or None, rounds)


def _optimizer(keys: Ledger, owner: str, target: str, lr: float) -> None:
    optim, target = owner + "optim.", target + "."
    keys.copy(optim + "lr", target + "lr", lr)
    keys.copy(optim + "weight_decay", target + "weight_decay", 0.01)
    keys.copy(keys.spelling(owner + "grad_clip", optim + "clip_grad"), target + "grad_clip", 1.0)
    if len(betas := keys.get(optim + "betas", [0.9, 0.999])) != 2:
        keys.refuse(optim + "betas", "AdamW takes two")
    for name, beta in zip(("beta1", "beta2"), betas, strict=False):
        keys.put(target + name, beta, optim + "betas")
    styles = (optim + name for name in ("warmup_style", "lr_scheduler_type", "lr_decay_style"))
    keys.choose(keys.spelling(*styles), target + "schedule", "constant", SCHEDULES)
    keys.copy(optim + "min_lr_ratio", target + "min_lr_ratio", 0.0)
    count, ratio = optim + "lr_warmup_steps", optim + "lr_warmup_steps_ratio"
    if (steps := keys.get(count, -1)) >= 0:
        keys.put(target + "warmup_steps", steps, count)
        keys.ignore(ratio, "lr_warmup_steps takes its place")
    else:
        keys.put(target + "warmup_ratio", keys.get(ratio, 0.0), ratio, count)


def _critic(keys: Ledger, era: Era, batch: int, group: int) -> None:
    if not keys.copy("critic.model.path", "critic.path", None, str):
        keys.traps.append(
            "No critic.model.path is given. verl would look for a fixed 7B model; "
            "megarl starts the critic from the actor's."
        )
    keys.copy("critic.cliprange_value", "critic.value_clip", 0.5)
    keys.copy("critic.ppo_epochs", "critic.epochs", None, int)
    warmup = "trainer.critic_warmup"
    keys.put("critic.warmup_steps", max(keys.get(warmup, 0) - 1, 0), warmup)
    key = "critic.ppo_mini_batch_size"
    mini, unit = keys.count(key, keys.count(MINI, 256)), group if era.old else 1
    keys.put("critic.prompts_per_update", min(math.ceil(mini / unit), batch), key)
    if mini % unit and mini < batch * unit:
        keys.traps.append(
            f"Early verl's critic took {mini} responses an update. megarl takes whole groups of "
            f"{group}: {math.ceil(mini / unit) * unit} responses."
        )
    _optimizer(keys, "critic.", "critic.optimizer", 1e-5)
    mode = keys.settings["algorithm.loss_aggregation"].replace("_", "-")
    keys.lack(
        {
            r"critic\.loss_agg_mode": ("aggregation for the critic alone", (mode,)),
            r"critic\.enable": ("GAE without a critic", (True,)),
            r"critic\.shuffle": ("shuffling within a step", (False,)),
        }
    )
