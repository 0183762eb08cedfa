"""Translates verl's keys that decide the gradient, with the defaults of the command's era."""

import math

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.era import Era
from megarl.config.dialects.verl.lora import translate_adapters
from megarl.config.dialects.verl.names import ACTOR, BATCH, MINI_BATCH, ROLLOUT
from megarl.config.dialects.verl.optimizer import translate_optimizer
from megarl.config.dialects.verl.teacher import only_distils

_ALGORITHMS = {
    "gae": "ppo",
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "remax": "remax",
    "gpg": "gpg",
    "gdpo": "gdpo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_LOSSES = {
    "vanilla": "ppo",
    "bypass_mode": "ppo",
    "gspo": "gspo",
    "cispo": "cispo",
    "sapo": "sapo",
    "geo_mean": "gmpo",
    "dppo_tv": "dppo_tv",
    "dppo_kl": "dppo_kl",
    "gpg": "reinforce",
}
# The keys of the task's own loss, which has no part in plain distillation.
_TASK_KEYS = (
    rf"algorithm\.(adv_estimator|norm_adv_by_std_in_grpo|gamma|lam|use_kl_in_reward|kl_.*)"
    rf"|{ACTOR}(use_kl_loss|kl_loss_\w+|entropy_coeff|clip_ratio\w*|policy_loss\..*)"
)
_AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
)


def translate_algorithm(keys: Ledger, era: Era, batch: int) -> None:
    """`batch` is the prompts of a step."""
    group_size = keys.put("rollout.samples_per_prompt", keys.count(ROLLOUT + "n", 1), ROLLOUT + "n")
    _updates(keys, era, batch)
    if only_distils(keys):
        name = "distill"
        loss = keys.put("algorithm.loss", "auto")
        keys.ignore_all({_TASK_KEYS: "without task rewards, verl drops this loss and its terms"})
    else:
        name = _advantage(keys, group_size)
        loss = keys.choose(ACTOR + "policy_loss.loss_mode", "algorithm.loss", "vanilla", _LOSSES)
        _clipping(keys, era, loss)
        _gates(keys, loss)
        keys.copy(ACTOR + "entropy_coeff", "algorithm.entropy_coef", 0.001 if era.old else 0.0)
        _kl(keys, era)
    _aggregation(keys, loss)
    _dynamic_sampling(keys, batch)
    translate_optimizer(keys, ACTOR, "optimizer", default_lr=1e-6)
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
    if name == "gdpo":
        _reward_fields(keys)
        keys.require(std_key, True, "GDPO without the deviation")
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
    keys.ignore_all({rf"algorithm\.(gamma|lam|gdpo_\w+)|{std_key}": f"{name} doesn't use it"})
    return name


def _reward_fields(keys: Ledger) -> None:
    names_key = "algorithm.gdpo_reward_keys"
    weights_key = "algorithm.gdpo_reward_weights"
    names = keys.get(names_key, [])
    weights = keys.get(weights_key, [1.0] * len(names))
    if not names:
        keys.refuse(names_key, "gdpo needs it")
    if len(weights) != len(names):
        keys.refuse(weights_key, f"it needs a weight for each of {names_key}")
    fields = {str(name): weight for name, weight in zip(names, weights, strict=False)}
    keys.put("algorithm.reward_fields", fields, names_key, weights_key)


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
    if loss in ("ppo", "dppo_tv", "dppo_kl"):
        keys.copy(dual_key, "algorithm.dual_clip", None if era.old else 3.0, float)
    keys.ignore(dual_key, f"{loss} has no dual clip")


def _gates(keys: Ledger, loss: str) -> None:
    if loss == "sapo":
        for name, target, usual in (("pos", "positive", 1.0), ("neg", "negative", 1.05)):
            key = keys.spelling(f"{ACTOR}tau_{name}", f"{ACTOR}policy_loss.tau_{name}")
            keys.copy(key, f"algorithm.tau_{target}", usual)
    others = rf"{ACTOR}((policy_loss\.)?tau_\w+|policy_loss\.(\w+_cov_\w+|ppo_kl_coef|dro_beta))"
    keys.ignore_all({others: f"{loss} doesn't use it"})


def _aggregation(keys: Ledger, loss: str) -> None:
    key = ACTOR + "loss_agg_mode"
    if loss in ("sapo", "gmpo"):
        keys.ignore(key, f"{loss} always takes seq-mean-token-mean")
        mode = keys.put("algorithm.loss_aggregation", "seq_mean_token_mean")
    else:
        modes = {name: name.replace("-", "_") for name in _AGGREGATIONS}
        mode = keys.choose(key, "algorithm.loss_aggregation", "token-mean", modes)
    if loss == "gspo" and mode != "seq_mean_token_mean":
        keys.traps.append(f"GSPO's paper, and verl in 2025, take {key}=seq-mean-token-mean.")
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
        # With a plus, an estimator keeps its value and takes the gradient of k2.
        estimators = _ESTIMATORS | {f"{name}+": "k2" for name in _ESTIMATORS}
        keys.choose(ACTOR + "kl_loss_type", "algorithm.kl.estimator", "low_var_kl", estimators)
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


def _dynamic_sampling(keys: Ledger, batch: int) -> None:
    prefix = "algorithm.filter_groups."
    enable_key = prefix + "enable"
    metric_key = prefix + "metric"
    rounds_key = prefix + "max_num_gen_batches"
    size_key = "data.gen_batch_size"
    if not keys.get(enable_key, False):
        if keys.undecided(size_key) and keys.get(size_key, batch) != batch:
            keys.refuse(size_key, f"without {enable_key}, it must equal {BATCH}")
        keys.ignore_all({f"{prefix}.*|{size_key}": "dynamic sampling is off"})
        return
    metric = keys.get(metric_key, "reward")
    if metric == "seq_final_reward" and keys.settings.get("algorithm.kl.placement") == "reward":
        keys.refuse(metric_key, "megarl filters groups before the KL penalty. Use seq_reward")
    if metric in ("seq_reward", "seq_final_reward"):
        metric = "reward"
    keys.put("algorithm.dynamic_sampling.metric", metric, enable_key, metric_key)
    keys.copy(size_key, "algorithm.dynamic_sampling.prompts_per_round", batch)
    keys.put("algorithm.dynamic_sampling.max_rounds", keys.limit(rounds_key), rounds_key)
    keys.ignore(prefix + "max_inflight_gen_batches", "it only decides when rounds are generated")


def _critic(keys: Ledger, era: Era, batch: int, group_size: int) -> None:
    path = keys.copy("critic.model.path", "critic.path", None, str)
    if not path:
        keys.traps.append(
            "No critic.model.path is given. verl would look for a fixed 7B model; "
            "megarl starts the critic from the actor's."
        )
    translate_adapters(keys, "critic.model.", "critic.lora.")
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

    translate_optimizer(keys, "critic.", "critic.optimizer", default_lr=1e-5)
    mode = keys.settings["algorithm.loss_aggregation"].replace("_", "-")
    keys.require(r"critic\.loss_agg_mode", mode, "aggregation for the critic alone")
    keys.require(r"critic\.enable", True, "GAE without a critic")
    keys.require(r"critic\.shuffle", False, "shuffling within a step")
    factor = keys.settings.get("algorithm.loss_norm_tokens")
    keys.require(r"critic\.loss_scale_factor", factor, "aggregation for the critic alone")
