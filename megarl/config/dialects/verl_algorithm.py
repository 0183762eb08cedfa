"""Translates verl's keys that decide the gradient, with the defaults of the command's era."""

import math

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl_era import BATCH, MINI_BATCH, Era

ACTOR = "actor_rollout_ref.actor."
ROLLOUT = "actor_rollout_ref.rollout."
_ALGORITHMS = {
    "gae": "ppo",
    "grpo": "grpo",
    "rloo": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
)
SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}


def translate_algorithm(keys: Ledger, era: Era) -> None:
    batch = keys.put("rollout.prompts_per_step", keys.count(BATCH, 1024), BATCH)
    group_size = keys.put("rollout.samples_per_prompt", keys.count(ROLLOUT + "n", 1), ROLLOUT + "n")
    name = _advantage(keys, group_size)
    _updates(keys, era, batch)
    losses = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
    loss = keys.choose(ACTOR + "policy_loss.loss_mode", "algorithm.loss", "vanilla", losses)
    _clipping(keys, era, loss)
    _aggregation(keys, loss)
    keys.copy(ACTOR + "entropy_coeff", "algorithm.entropy_coef", 0.001 if era.old else 0.0)
    _kl(keys, era)
    _importance(keys)
    _dynamic_sampling(keys, batch)
    _optimizer(keys, ACTOR, "optimizer", default_lr=1e-6)
    if name == "ppo":
        _critic(keys, era, batch, group_size)
        return
    if keys.get("trainer.critic_warmup", 0) > 1:
        keys.refuse("trainer.critic_warmup", "with no critic, its steps would train nothing")
    unused = "only algorithm.adv_estimator=gae has a critic"
    keys.ignore_all({r"critic\..*|trainer\.critic_warmup": unused})


def _advantage(keys: Ledger, group_size: int) -> str:
    """Translates the advantage estimator. Returns megarl's `algorithm.name`."""
    key = "algorithm.adv_estimator"
    std_key = "algorithm.norm_adv_by_std_in_grpo"
    name: str = keys.choose(key, "algorithm.name", "gae", _ALGORITHMS)
    if key not in keys.given:
        trap = f"No {key} is given, so verl's default, gae, trains a critic as large as the actor."
        if group_size > 1:
            trap += f" With {group_size} responses a prompt, {key}=grpo may be what was meant."
        keys.traps.append(trap)
    if name == "grpo":
        name = "grpo" if keys.get(std_key, True) else "dr_grpo"
        keys.put("algorithm.name", name, std_key)
    if group_size == 1 and name in ("grpo", "dr_grpo", "rloo"):
        keys.put("algorithm.advantage", "reward", key, why="groups of one")
        keys.traps.append(
            f"{name.upper()} with groups of one has no baseline: the advantage is the raw reward. "
            f"Set {ROLLOUT}n above 1 to compare responses."
        )
    if name in ("ppo", "reinforce_pp"):
        keys.copy("algorithm.gamma", "algorithm.gamma", 1.0)
    if name == "ppo":
        keys.copy("algorithm.lam", "algorithm.lam", 1.0)
    keys.ignore_all({rf"algorithm\.(gamma|lam)|{std_key}": f"{name} doesn't use it"})
    return name


def _updates(keys: Ledger, era: Era, batch: int) -> None:
    mini_batch = keys.count(MINI_BATCH, 256)
    keys.put("algorithm.prompts_per_update", mini_batch if mini_batch < batch else None, MINI_BATCH)
    if mini_batch > batch:
        keys.traps.append(
            f"The mini-batch ({mini_batch} prompts) is larger than the batch ({batch}), so a step "
            f"is one update. Early verl also shrank its gradient to 1/{mini_batch / batch:g}, and "
            "later verl refuses this. megarl doesn't shrink it: expect a larger actor/grad_norm."
        )
    epochs = keys.copy(ACTOR + "ppo_epochs", "algorithm.epochs", 1)
    if epochs > 1 and era.old:
        keys.traps.append("Early verl's FSDP actor ignored ppo_epochs. megarl honours it.")
    if mini_batch < batch and keys.get(ACTOR + "shuffle", False):
        keys.refuse(ACTOR + "shuffle", "megarl's updates take whole groups, in the prompts' order")
    keys.ignore(ACTOR + "shuffle", "it is off, or a step is one update")


def _clipping(keys: Ledger, era: Era, loss: str) -> None:
    both_key = ACTOR + "clip_ratio"
    for side in ("low", "high"):
        key = f"{both_key}_{side}"
        if era.old and key not in keys.given:
            key = both_key
        keys.copy(key, f"algorithm.clip_{side}", 0.2)
    replaced = "clip_ratio_low and clip_ratio_high, with defaults of their own, replace it"
    keys.ignore(both_key, replaced)
    if not era.old and keys.get(both_key, 0.2) != 0.2 and f"{both_key}_low" not in keys.given:
        keys.traps.append(f"{both_key} alone does nothing in verl. Set its _low and _high forms.")
    dual_key = ACTOR + "clip_ratio_c"
    if loss == "ppo":
        keys.copy(dual_key, "algorithm.dual_clip", None if era.old else 3.0, float)
    keys.ignore(dual_key, f"{loss} has no dual clip")


def _aggregation(keys: Ledger, loss: str) -> None:
    key = ACTOR + "loss_agg_mode"
    if loss == "gspo":
        keys.ignore(key, "gspo always takes seq-mean-token-mean")
        mode = keys.put("algorithm.loss_aggregation", "seq_mean_token_mean")
    else:
        modes = {name: name.replace("-", "_") for name in _AGGREGATIONS}
        mode = keys.choose(key, "algorithm.loss_aggregation", "token-mean", modes)
    factor_key = ACTOR + "loss_scale_factor"
    if mode == "seq_mean_token_sum_norm":
        keys.copy(factor_key, "algorithm.loss_norm_tokens", None, int)
    keys.ignore(factor_key, "only seq-mean-token-sum-norm uses it")
    one_per_pass = keys.given.get(ACTOR + "ppo_micro_batch_size_per_gpu") == "1"
    if mode == "token_mean" and one_per_pass and not keys.get(ACTOR + "use_dynamic_bsz", False):
        keys.traps.append(
            "In 2025 verl took the token mean inside each pass, so a micro-batch of 1 weighed all "
            "responses alike. megarl weighs all tokens alike. For that old weighting, add "
            f"{key}=seq-mean-token-mean."
        )


def _kl(keys: Ledger, era: Era) -> None:
    loss_switch = ACTOR + "use_kl_loss"
    reward_switch = "algorithm.use_kl_in_reward"
    switches = (loss_switch, reward_switch)
    in_loss = keys.get(loss_switch, False)
    loss_coef = keys.get(ACTOR + "kl_loss_coef", 0.001) if in_loss else 0
    in_reward = keys.get(reward_switch, era.old and not in_loss and not era.deepscaler)
    reward_coef = keys.get("algorithm.kl_ctrl.kl_coef", 0.001) if in_reward else 0
    if loss_coef and reward_coef:
        why = "megarl has one KL term, in the loss or in the reward. Turn one off"
        keys.refuse(reward_switch, why)
    if loss_coef:
        keys.put("algorithm.kl.coef", loss_coef, ACTOR + "kl_loss_coef")
        keys.choose(ACTOR + "kl_loss_type", "algorithm.kl.estimator", "low_var_kl", _ESTIMATORS)
        keys.put("algorithm.kl.placement", "loss", *switches)
    elif reward_coef:
        keys.put("algorithm.kl.coef", reward_coef, "algorithm.kl_ctrl.kl_coef")
        keys.choose("algorithm.kl_penalty", "algorithm.kl.estimator", "kl", _ESTIMATORS)
        keys.put("algorithm.kl.placement", "reward", *switches)
        _kl_controller(keys)
    else:
        keys.put("algorithm.kl.coef", 0.0, *switches, why="no reference is loaded")
    keys.ignore_all({ACTOR + "kl_loss_(coef|type)": "there is no KL term in the loss"})
    reward_keys = r"algorithm\.kl_(penalty|ctrl\.(type|kl_coef|target_kl|horizon))"
    keys.ignore_all({reward_keys: "it belongs to the KL term of the reward, which is off"})


def _kl_controller(keys: Ledger) -> None:
    """Translates the fixed or adaptive weight of the KL in the reward."""
    prefix = "algorithm.kl_ctrl."
    targets = {"fixed": None, "adaptive": keys.get(prefix + "target_kl", 0.1)}
    target = keys.choose(prefix + "type", "algorithm.kl.target", "fixed", targets)
    if target:
        keys.put("algorithm.kl.target", target, prefix + "target_kl")
        keys.copy(prefix + "horizon", "algorithm.kl.horizon", 10000)
    keys.ignore_all({prefix + "(target_kl|horizon)": "only an adaptive weight uses it"})


def _importance(keys: Ledger) -> None:
    level_key = "algorithm.rollout_correction.rollout_is"
    old_cap_key = ACTOR + "tis_imp_ratio_cap"
    if keys.get(level_key, kind=str):
        levels = {"token": "token", "sequence": "sequence"}
        keys.choose(level_key, "algorithm.importance.level", "token", levels)
        keys.copy(level_key + "_threshold", "algorithm.importance.cap", 2.0)
        refuse_truncated(keys, level_key)
    elif keys.get(old_cap_key, -1.0) > 0:
        keys.put("algorithm.importance.level", "token", old_cap_key)
        keys.copy(old_cap_key, "algorithm.importance.cap", -1.0)
        refuse_truncated(keys, old_cap_key)
    else:
        keys.ignore_all({f"{level_key}(_threshold)?|{old_cap_key}": "importance sampling is off"})


def refuse_truncated(keys: Ledger, key: str) -> None:
    """Refuses `key` under top_p or top_k: its importance weights need the whole distribution."""
    if keys.settings["rollout.top_p"] < 1 or keys.settings["rollout.top_k"]:
        keys.refuse(key, "megarl has no importance weights under top_p or top_k")


def _dynamic_sampling(keys: Ledger, batch: int) -> None:
    prefix = "algorithm.filter_groups."
    enable_key = prefix + "enable"
    metric_key = prefix + "metric"
    rounds_key = prefix + "max_num_gen_batches"
    size_key = "data.gen_batch_size"
    if not keys.get(enable_key, False):
        if keys.get(size_key, batch) != batch:
            keys.refuse(size_key, f"without {enable_key}, it must equal {BATCH}")
        keys.ignore_all({f"{prefix}.*|{size_key}": "dynamic sampling is off"})
        return
    metric = keys.get(metric_key, kind=str)
    if metric is None:
        keys.refuse(enable_key, f"it needs {metric_key}, such as acc")
    if metric == "seq_final_reward" and keys.settings.get("algorithm.kl.placement") == "reward":
        keys.refuse(metric_key, "megarl filters groups before the KL penalty. Use seq_reward")
    if metric in ("seq_reward", "seq_final_reward"):
        metric = "reward"
    keys.put("algorithm.dynamic_sampling.metric", metric, enable_key, metric_key)
    keys.copy(size_key, "algorithm.dynamic_sampling.prompts_per_round", batch)
    keys.put("algorithm.dynamic_sampling.max_rounds", keys.limit(rounds_key), rounds_key)


def _optimizer(keys: Ledger, owner: str, section: str, default_lr: float) -> None:
    """Translates the optimizer of `owner`, the actor's or the critic's prefix, into `section`."""
    prefix = owner + "optim."
    keys.copy(prefix + "lr", f"{section}.lr", default_lr)
    keys.copy(prefix + "weight_decay", f"{section}.weight_decay", 0.01)
    clip_key = keys.spelling(owner + "grad_clip", prefix + "clip_grad")
    keys.copy(clip_key, f"{section}.grad_clip", 1.0)

    betas = keys.get(prefix + "betas", [0.9, 0.999])
    if len(betas) != 2:
        keys.refuse(prefix + "betas", "AdamW takes two")
    for name, beta in zip(("beta1", "beta2"), betas, strict=False):
        keys.put(f"{section}.{name}", beta, prefix + "betas")

    schedule_key = keys.spelling(
        prefix + "warmup_style", prefix + "lr_scheduler_type", prefix + "lr_decay_style"
    )
    keys.choose(schedule_key, f"{section}.schedule", "constant", SCHEDULES)
    keys.copy(prefix + "min_lr_ratio", f"{section}.min_lr_ratio", 0.0)
    steps_key = prefix + "lr_warmup_steps"
    ratio_key = prefix + "lr_warmup_steps_ratio"
    steps = keys.get(steps_key, -1)
    if steps >= 0:
        keys.put(f"{section}.warmup_steps", steps, steps_key)
        keys.ignore(ratio_key, "lr_warmup_steps takes its place")
    else:
        keys.put(f"{section}.warmup_ratio", keys.get(ratio_key, 0.0), ratio_key, steps_key)


def _critic(keys: Ledger, era: Era, batch: int, group_size: int) -> None:
    path = keys.copy("critic.model.path", "critic.path", None, str)
    if not path:
        keys.traps.append(
            "No critic.model.path is given. verl would look for a fixed 7B model; "
            "megarl starts the critic from the actor's."
        )
    keys.copy("critic.cliprange_value", "critic.value_clip", 0.5)
    keys.copy("critic.ppo_epochs", "critic.epochs", None, int)
    warmup_key = "trainer.critic_warmup"
    keys.put("critic.warmup_steps", max(keys.get(warmup_key, 0) - 1, 0), warmup_key)

    size_key = "critic.ppo_mini_batch_size"
    mini_batch = keys.count(size_key, keys.count(MINI_BATCH, 256))
    per_prompt = group_size if era.old else 1  # early verl counted this size in responses
    prompts = math.ceil(mini_batch / per_prompt)
    keys.put("critic.prompts_per_update", min(prompts, batch), size_key)
    if mini_batch % per_prompt and mini_batch < batch * per_prompt:
        keys.traps.append(
            f"Early verl's critic took {mini_batch} responses an update. megarl takes whole "
            f"groups of {group_size}: {prompts * per_prompt} responses."
        )

    _optimizer(keys, "critic.", "critic.optimizer", default_lr=1e-5)
    mode = keys.settings["algorithm.loss_aggregation"].replace("_", "-")
    keys.require(r"critic\.loss_agg_mode", mode, "aggregation for the critic alone")
    keys.require(r"critic\.enable", True, "GAE without a critic")
    keys.require(r"critic\.shuffle", False, "shuffling within a step")
