"""Translates the keys of AReaL 0.3's asynchronous PPO, with its defaults."""

import math
import os
import re

from megarl.config.dialects.ledger import Gpus, Ledger, Unsupported
from megarl.config.dialects.verl.corrections import refuse_truncated
from megarl.config.dialects.verl.optimizer import SCHEDULES

MODEL = "actor.path"
_HUB_FILE = re.compile(r"hf-dataset://([^/]+/[^/]+)/(.+)")
_ALL_TOKENS = 10**6  # a top_k this large is AReaL's way to say "all"
_SAVE_DEFAULTS = {"exp_ctrl.save_freq_epochs": 1, "exp_ctrl.ckpt_freq_secs": 600}
_OPTIMIZER = {  # AReaL's name: megarl's name, and AReaL's default
    "lr": ("lr", 2e-5),
    "weight_decay": ("weight_decay", 0.05),
    "beta1": ("beta1", 0.9),
    "beta2": ("beta2", 0.95),
    "eps": ("eps", 1e-5),
    "warmup_steps_proportion": ("warmup_ratio", 0.001),
    "min_lr_ratio": ("min_lr_ratio", 0.0),
    "gradient_clipping": ("grad_clip", 1.0),
}
# Both tables are keyed by regular expressions for whole keys.
_UNSUPPORTED = {
    r"--config-\w+|-c[npd]": Unsupported("reader for YAML files: give their settings as keys"),
    r"ppo\.disable_value": Unsupported("critic of AReaL's kind, with normalised values", (True,)),
    r"ppo\.early_stop_(imp_ratio|kl)": Unsupported("early stop of an update"),
    r"ppo\.actor_sample_reuse": Unsupported("second pass over a step's samples", (1,)),
    r"ppo\.gen\.n": Unsupported("count of responses but group_size", (1,)),
    r"\w+\.init_from_scratch": Unsupported("start from random weights", (False,)),
    r"rw_type": Unsupported("reward but one for the whole response", ("sparse",)),
    r"success_rate_ub": Unsupported("filter by a group's success rate", (1,)),
    r"success_rate_lb": Unsupported("filter by a group's success rate", (0,)),
    r"exp_ctrl\.benchmark_n_seqs": Unsupported("limit on the sequences of a run"),
    r"ppo\.(discount|gae_lambda)": Unsupported("discount without a critic", (1,)),
    r"ppo\.use_adaptive_kl_ctl": Unsupported("adaptive weight of AReaL's kind", (False,)),
    r"ppo\.gen\.min_new_tokens": Unsupported("least response length", (0,)),
    r"ppo\.gen\.greedy": Unsupported("greedy training rollout", (False,)),
    r"mask_(too_long|no_eos_with_zero)": Unsupported("mask for responses that are cut", (False,)),
    r"actor\.optimizer\.type": Unsupported("optimizer but AdamW", ("adam",)),
}
_IGNORED = {
    r"\w+\.type\._class": "megarl reads the family from the model's config.json",
    r"\w+\.mb_spec\.\w+": "megarl sizes its own passes, and divides by the whole update's counts",
    r"actor\.(sglang|vllm)\.\w+": "megarl sets up the engine itself, and samples from the same "
    "distribution",
    "new_tokens_per_chunk|flush_request_timeout": "new weights interrupt a response at once, "
    "and it goes on under them",
    r"(mem|cpus)_per_\w+|n_rollout_workers|mode|cluster\.\w+|\w*cache_\w+": "it "
    "only concerns how AReaL schedules its workers",
    "metric_discovery_port|ray_temp_path": "it only concerns AReaL's own services",
    r"\w+\.bf16|actor\.optimizer\.(\w*loss_scale\w*|hysteresis)": "megarl trains in bfloat16, "
    "which needs no loss scaling",
    r"actor\.megatron\..*": "megarl sets up Megatron itself, and reduces gradients in float32",
    r"ppo\.fuse_rew_ref|\w+\.(gradient_checkpointing|offload)": "it only trades memory for time, "
    "which megarl decides itself",
    r"critic(_train|_inf)?\..*|ppo\.(value|critic)_\w+": "there is no critic",
    r"(wandb|swanlab|tensorboard)\.\w+": "it only concerns logging",
    r"exp_ctrl\.eval_freq_\w+": "it only concerns when AReaL evaluates",
    r"recover_(retries|after)": "restarts are the launcher's job",
}


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    """Fills the ledger with settings and verdicts. Returns the GPUs that the command asks for."""
    model = keys.get(MODEL, kind=str)
    if model:
        keys.put("model.path", os.path.expanduser(model), MODEL)
    _dataset(keys)
    keys.copy("dataset.max_prompt_len", "data.max_prompt_tokens", 1024)
    keys.put("data.overlong", "drop")
    keys.put("data.template", "none")
    keys.copy("ppo.gen.max_new_tokens", "rollout.max_response_tokens", 27648)
    keys.copy("ppo.gen.temperature", "rollout.temperature", 1.0)
    keys.copy("ppo.gen.top_p", "rollout.top_p", 1.0)
    top_k = keys.get("ppo.gen.top_k", 0)
    keys.put("rollout.top_k", top_k if 0 < top_k < _ALL_TOKENS else None, "ppo.gen.top_k")
    _advantage(keys)
    _reward_range(keys)
    _updates(keys)
    _clipping(keys)
    _importance(keys)
    _kl(keys, model)
    for key, (name, default) in _OPTIMIZER.items():
        keys.copy(f"actor.optimizer.{key}", f"optimizer.{name}", default)
    keys.choose("actor.optimizer.lr_scheduler_type", "optimizer.schedule", "constant", SCHEDULES)
    _staleness(keys)
    gpus = _gpus(keys)
    _run(keys)
    _checkpoints(keys)
    keys.refuse_unsupported(_UNSUPPORTED)
    keys.ignore_all(_IGNORED)
    return gpus


def _dataset(keys: Ledger) -> None:
    key = "dataset.path"
    paths = keys.put("data.train", keys.get(key, []), key)
    for match in filter(None, map(_HUB_FILE.fullmatch, map(str, paths))):
        download = f"hf download {match[1]} {match[2]} --repo-type dataset --local-dir ."
        keys.refuse(key, f"megarl reads local files: run `{download}`, and give {match[2]}")
    keys.copy("shuffle_dataset", "data.shuffle", True)


def _advantage(keys: Ledger) -> None:
    group_size = keys.put("rollout.samples_per_prompt", keys.count("group_size", 16), "group_size")
    norm_key = "ppo.adv_norm"
    by_group_key = keys.spelling("group_adv_norm", "ppo.group_adv_norm")
    keys.put("algorithm.name", "grpo")
    if keys.get(norm_key, True):
        name = "group_norm" if keys.get(by_group_key, False) else "batch_norm"
        keys.put("algorithm.advantage", name, norm_key, by_group_key)
        if name == "group_norm" and group_size == 1:
            keys.traps.append("Normalised within groups of one, every advantage is 0.")
        return
    keys.put("algorithm.advantage", "reward", norm_key)
    keys.ignore(by_group_key, f"it does nothing without {norm_key}")
    if keys.get(by_group_key, False):
        trap = f"{by_group_key} does nothing without {norm_key}: the advantage is the raw reward."
        if group_size == 1:
            trap += " Groups of one have no baseline either."
        keys.traps.append(trap)


def _reward_range(keys: Ledger) -> None:
    """Maps megarl's scores of 0 and 1 to the rewards that AReaL makes of its -1 and 1."""
    scaling_key = "ppo.reward_output_scaling"
    bias_key = "ppo.reward_output_bias"
    limit_key = "ppo.max_reward_clip"
    limit = keys.get(limit_key, 20.0)
    scaling = keys.get(scaling_key, 5.0)
    bias = keys.get(bias_key, 0.0)

    def reward(score: int) -> float:
        scaled: float = (score - bias) * scaling
        return float(max(-limit, min(scaled, limit)))

    keys.put("reward.scale", reward(1) - reward(-1), scaling_key, bias_key, limit_key)
    keys.put("reward.shift", reward(-1), scaling_key, bias_key)


def _updates(keys: Ledger) -> None:
    batch_key = "dataset.train_bs_n_seqs"
    updates_key = "ppo.ppo_n_minibatches"
    batch = keys.put("rollout.prompts_per_step", keys.count(batch_key, 512), batch_key)
    updates = keys.count(updates_key, 4)
    per_update = keys.put("algorithm.prompts_per_update", math.ceil(batch / updates), updates_key)
    if math.ceil(batch / per_update) != updates:
        keys.refuse(updates_key, f"whole groups of {batch} prompts make no {updates} even updates")
    keys.put("algorithm.loss_aggregation", "token_mean")


def _clipping(keys: Ledger) -> None:
    keys.copy("ppo.eps_clip", "algorithm.clip_low", 0.2)
    keys.copy("ppo.eps_clip", "algorithm.clip_high", 0.2)
    keys.copy("ppo.c_clip", "algorithm.dual_clip", None, float)
    stop_key = "ppo.early_stop_imp_ratio"
    if stop_key not in keys.given or keys.get(stop_key) == 5:
        keys.ignore(stop_key, "it is AReaL's default, and megarl only clips")
        keys.traps.append("AReaL skips an update whose mean ratio is over 5. megarl only clips.")


def _importance(keys: Ledger) -> None:
    decoupled_key = "ppo.use_decoupled_loss"
    recompute_key = "ppo.recompute_logprob"
    if keys.get(decoupled_key, True):
        keys.put("algorithm.importance.level", "token", decoupled_key)
        keys.copy("ppo.behav_imp_weight_cap", "algorithm.importance.cap", None, float)
        keys.put("algorithm.importance.above_cap", "drop")
        keys.ignore(recompute_key, "the decoupled loss always recomputes")
        refuse_truncated(keys, decoupled_key)
    else:
        source = "trainer" if keys.get(recompute_key, True) else "engine"
        keys.put("algorithm.old_logprobs", source, decoupled_key, recompute_key)
        keys.put("algorithm.importance.level", "none", decoupled_key)
        keys.ignore("ppo.behav_imp_weight_cap", "only the decoupled loss uses it")


def _kl(keys: Ledger, model: str | None) -> None:
    coef = keys.copy("ppo.kl_ctl", "algorithm.kl.coef", 0.0)
    if coef:
        keys.put("algorithm.kl.estimator", "k1")
        keys.put("algorithm.kl.placement", "reward")
        keys.require(r"ref\.path", model, "separate reference model")
    else:
        keys.ignore_all({r"ref\..*": "with ppo.kl_ctl=0 there is no reference"})


def _staleness(keys: Ledger) -> None:
    key = "max_concurrent_rollouts"
    staleness = keys.copy("max_head_offpolicyness", "rollout.max_staleness", 4)
    if not staleness:
        keys.ignore(key, "a synchronous step starts all its prompts at once")
        return
    batch = keys.settings["rollout.prompts_per_step"]
    prompts = keys.count(key, batch)
    why = "a step's prompts start together all the same" if prompts < batch else ""
    samples = prompts * keys.settings["rollout.samples_per_prompt"]
    keys.put("rollout.samples_in_flight", samples, key, why=why)
    keys.put("rollout.keep_kv_cache", False)  # AReaL computes it again under the new weights


def _gpus(keys: Ledger) -> Gpus:
    """Divides the GPUs between trainers and engines, as `allocation_mode` says."""
    nodes = keys.count("n_nodes", 1)
    per_node = keys.count("n_gpus_per_node", 8)
    available = nodes * per_node
    trainers = available
    key = "allocation_mode"
    mode = keys.get(key, "")
    layout = r"((?:[dpm][1-9]\d*){3})"
    match = re.fullmatch(rf"(?:(?:vllm|sglang)\.{layout}\+)?{layout}", mode)
    if match:
        engine = _axis_sizes(match[1] or "d0")  # colocated engines take no GPUs of their own
        trainer = _axis_sizes(match[2])
        engines = keys.put("rollout.gpus", math.prod(engine.values()), key)
        keys.put("rollout.tp", engine.get("m", 1), key)
        keys.put("parallel.tp", trainer.get("m", 1), key)
        keys.put("parallel.pp", trainer.get("p", 1), key)
        trainers = math.prod(trainer.values())
        used = engines + trainers
        if used != available:
            keys.traps.append(f"{key} uses {used} GPUs, but the nodes have {available}.")
    elif mode:
        keys.refuse(key, "megarl reads only the forms sglang.d4p1m1+d2p2m1 and d2p2m1")
    keys.ignore(key, "it is empty")
    for count_key in ("n_nodes", "n_gpus_per_node"):
        keys.mapped(count_key, f"{trainers} trainer rank(s), on {nodes} node(s)")
    return Gpus(nodes, per_node, trainers)


def _axis_sizes(layout: str) -> dict[str, int]:
    """The data, pipeline and model (tensor) sizes of a layout such as `d4p1m2`, by letter."""
    return {axis: int(size) for axis, size in re.findall(r"(\D)(\d+)", layout)}


def _run(keys: Ledger) -> None:
    parts = {"cluster.fileroot": "runs", "experiment_name": "areal", "trial_name": ""}
    if parts.keys() & keys.given.keys():
        names = [keys.label(key) or default for key, default in parts.items()]
        keys.put("run.dir", os.path.join(*names).rstrip("/"), *parts)
    if keys.label("wandb.mode") != "disabled":
        keys.put("run.wandb_project", keys.label("wandb.project"), "wandb.project")
        keys.put("run.name", keys.label("wandb.name"), "wandb.name")
    keys.copy("exp_ctrl.total_train_epochs", "run.epochs", 5)
    keys.copy("exp_ctrl.benchmark_steps", "run.steps", None, int)
    keys.copy("seed", "run.seed", 1)


def _checkpoints(keys: Ledger) -> None:
    """Merges AReaL's two schedules of saves into megarl's one.

    AReaL keeps what `save_freq` writes, and overwrites what `ckpt_freq` writes for recovery.
    """
    intervals = _save_intervals(keys)
    active = {key: interval for key, interval in intervals.items() if interval}
    steps = {key: interval for key, interval in active.items() if key.endswith("_steps")}
    seconds = {key: interval for key, interval in active.items() if key.endswith("_secs")}
    epochs = [key for key in active if key.endswith("_epochs")]
    keeps_all = any(".save_" in key for key in active)

    minutes = None
    if seconds:
        minutes = min(seconds.values()) / 60
    elif epochs and not steps:
        minutes = 30.0
    keys.put("run.save_every", math.gcd(*steps.values()) or None, *steps)
    keys.put("run.save_minutes", minutes, *seconds)
    keys.put("run.keep_checkpoints", None if keeps_all else 1)
    for key in intervals:
        keys.ignore(key, "megarl saves by steps and minutes" if key in epochs else "it is off")
    if epochs:
        keys.traps.append(
            "AReaL saves at an epoch's end, and megarl only by steps and minutes. For those same "
            "weights, set run.save_every to the steps of an epoch."
        )
    if keeps_all and minutes and "run.keep_checkpoints" not in keys.given:
        keys.traps.append(
            f"A checkpoint is saved every {minutes:g} minutes and ALL ARE KEPT, which can fill a "
            "disk. Set run.keep_checkpoints, or run.save_minutes=null."
        )
    modes = {"auto": "auto", "resume": "auto", "save": False, "disabled": False}
    keys.choose("recover_mode", "run.resume", "auto", modes)


def _save_intervals(keys: Ledger) -> dict[str, int]:
    """The interval of each of AReaL's six keys for saving. 0 is off."""
    intervals = {}
    for kind in ("save", "ckpt"):
        for unit in ("steps", "secs", "epochs"):
            key = f"exp_ctrl.{kind}_freq_{unit}"
            if key in keys.given:
                intervals[key] = keys.limit(key) or 0  # here null is off, and not the default
            else:
                intervals[key] = _SAVE_DEFAULTS.get(key, 0)
    return intervals
