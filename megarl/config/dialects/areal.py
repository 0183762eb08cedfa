"""The keys of AReaL 0.3's asynchronous PPO, with its defaults."""

import math
import os
import re
from typing import Any

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl_algorithm import SCHEDULES, refuse_truncated

MODEL = "actor.path"
_REWARD_LIMIT = 20.0
_OPTIMIZER = {
    "lr": ("lr", 2e-5),
    "weight_decay": ("weight_decay", 0.05),
    "beta1": ("beta1", 0.9),
    "beta2": ("beta2", 0.95),
    "eps": ("eps", 1e-5),
    "warmup_steps_proportion": ("warmup_ratio", 0.001),
    "min_lr_ratio": ("min_lr_ratio", 0.0),
    "gradient_clipping": ("grad_clip", 1.0),
}
_LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    r"--config-\w+|-c[npd]": ("reader for YAML files: give their settings as keys", ()),
    r"ppo\.disable_value": ("critic of AReaL's kind, with normalised values", (True,)),
    r"ppo\.early_stop_(imp_ratio|kl)": ("early stop of an update", ()),
    r"ppo\.(discount|gae_lambda)": ("discount without a critic", (1,)),
    r"ppo\.use_adaptive_kl_ctl": ("adaptive weight of AReaL's kind", (False,)),
    r"ppo\.gen\.min_new_tokens": ("least response length", (0,)),
    r"ppo\.gen\.greedy": ("greedy training rollout", (False,)),
    r"mask_(too_long|no_eos_with_zero)": ("mask for responses that are cut", (False,)),
    r"actor\.optimizer\.type": ("optimizer but AdamW", ("adam",)),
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
    r"ppo\.fuse_rew_ref|\w+\.(gradient_checkpointing|offload)": "it only trades memory for time, "
    "which megarl decides itself",
    r"critic(_train|_inf)?\..*|ppo\.value_\w+": "there is no critic",
    r"wandb\.\w+|tensorboard\.\w+": "it only concerns logging",
    r"exp_ctrl\.eval_freq_\w+": "it only concerns when AReaL evaluates",
    r"recover_(retries|after)": "restarts are the launcher's job",
}


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    if path := keys.get(MODEL, kind=str):
        keys.put("model.path", os.path.expanduser(path), MODEL)
    keys.put("data.train", keys.get("dataset.path", []), "dataset.path")
    keys.copy("dataset.max_prompt_len", "data.max_prompt_tokens", 1024)
    keys.put("data.overlong", "drop")
    keys.put("data.template", "none")
    keys.copy("ppo.gen.max_new_tokens", "rollout.max_response_tokens", 27648)
    keys.copy("ppo.gen.temperature", "rollout.temperature", 1.0)
    keys.copy("ppo.gen.top_p", "rollout.top_p", 1.0)
    top_k = keys.get("ppo.gen.top_k", 0)  # AReaL says "all" with a huge number
    keys.put("rollout.top_k", top_k if 0 < top_k < 10**6 else None, "ppo.gen.top_k")
    _advantage(keys)
    _loss(keys, path)
    for key, (name, default) in _OPTIMIZER.items():
        keys.copy(f"actor.optimizer.{key}", f"optimizer.{name}", default)
    keys.choose("actor.optimizer.lr_scheduler_type", "optimizer.schedule", "constant", SCHEDULES)
    _staleness(keys)
    gpus = _gpus(keys)
    _run(keys)
    _checkpoints(keys)
    keys.lack(_LACKING)
    keys.ignore_all(_IGNORED)
    return gpus


def _advantage(keys: Ledger) -> None:
    group = keys.put("rollout.samples_per_prompt", keys.count("group_size", 16), "group_size")
    norm, by_group = "ppo.adv_norm", keys.spelling("group_adv_norm", "ppo.group_adv_norm")
    keys.put("algorithm.name", "grpo")
    if keys.get(norm, True):
        name = "group_norm" if keys.get(by_group, False) else "batch_norm"
        keys.put("algorithm.advantage", name, norm, by_group)
        if name == "group_norm" and group == 1:
            keys.traps.append("Normalised within groups of one, every advantage is 0.")
    else:
        keys.put("algorithm.advantage", "reward", norm)
        keys.ignore(by_group, f"it does nothing without {norm}")
        if keys.get(by_group, False):
            keys.traps.append(
                f"{by_group} does nothing without {norm}: the advantage is the raw reward."
                + " Groups of one have no baseline either." * (group == 1)
            )
    sources = "ppo.reward_output_scaling", "ppo.reward_output_bias"
    scaling, bias = keys.get(sources[0], 5.0), keys.get(sources[1], 0.0)
    wrong, right = (max(-_REWARD_LIMIT, min((r - bias) * scaling, _REWARD_LIMIT)) for r in (-1, 1))
    keys.put("reward.scale", right - wrong, *sources)
    keys.put("reward.shift", wrong, *sources)


def _loss(keys: Ledger, model: str | None) -> None:
    size, key = "dataset.train_bs_n_seqs", "ppo.ppo_n_minibatches"
    batch = keys.put("rollout.prompts_per_step", keys.count(size, 512), size)
    updates = keys.count(key, 4)
    each = keys.put("algorithm.prompts_per_update", math.ceil(batch / updates), key)
    if math.ceil(batch / each) != updates:
        keys.refuse(key, f"whole groups of {batch} prompts make no {updates} even updates")
    keys.put("algorithm.loss_aggregation", "token_mean")
    for side in ("low", "high"):
        keys.copy("ppo.eps_clip", f"algorithm.clip_{side}", 0.2)
    keys.copy("ppo.c_clip", "algorithm.dual_clip", None, float)
    if "ppo.early_stop_imp_ratio" not in keys.given:
        keys.traps.append("AReaL skips an update whose mean ratio is over 5. megarl only clips.")

    decoupled, recompute = "ppo.use_decoupled_loss", "ppo.recompute_logprob"
    if keys.get(decoupled, True):
        keys.put("algorithm.importance.level", "token", decoupled)
        keys.copy("ppo.behav_imp_weight_cap", "algorithm.importance.cap", None, float)
        keys.put("algorithm.importance.above_cap", "drop")
        keys.ignore(recompute, "the decoupled loss always recomputes")
        refuse_truncated(keys, decoupled)
    else:
        source = "trainer" if keys.get(recompute, True) else "engine"
        keys.put("algorithm.old_logprobs", source, decoupled, recompute)
        keys.put("algorithm.importance.level", "none", decoupled)
        keys.ignore("ppo.behav_imp_weight_cap", "only the decoupled loss uses it")

    if keys.copy("ppo.kl_ctl", "algorithm.kl.coef", 0.0):
        keys.put("algorithm.kl.estimator", "k1")
        keys.put("algorithm.kl.placement", "reward")
        keys.lack({r"ref\.path": ("separate reference model", (model,))})
    else:
        keys.ignore_all({r"ref\..*": "with ppo.kl_ctl=0 there is no reference"})


def _staleness(keys: Ledger) -> None:
    key, step = "max_concurrent_rollouts", keys.settings["rollout.prompts_per_step"]
    if not keys.copy("max_head_offpolicyness", "rollout.max_staleness", 4):
        return keys.ignore(key, "a synchronous step starts all its prompts at once")
    prompts = keys.count(key, step)
    why = "a step's prompts start together all the same" * (prompts < step)
    samples = prompts * keys.settings["rollout.samples_per_prompt"]
    keys.put("rollout.samples_in_flight", samples, key, why=why)
    keys.put("rollout.keep_kv_cache", False)  # AReaL computes it again under the new weights


def _gpus(keys: Ledger) -> Gpus:
    nodes, per_node = keys.count("n_nodes", 1), keys.count("n_gpus_per_node", 8)
    trainers, key = nodes * per_node, "allocation_mode"
    sizes = r"((?:[dpm][1-9]\d*){3})"
    mode = keys.get(key, "")
    if match := re.fullmatch(rf"(?:(?:vllm|sglang)\.{sizes}\+)?{sizes}", mode):
        engine, trainer = (
            {axis: int(size) for axis, size in re.findall(r"(\D)(\d+)", part or "d0")}
            for part in match.groups()
        )
        engines = keys.put("rollout.gpus", math.prod(engine.values()), key)
        keys.put("rollout.tp", engine.get("m", 1), key)
        keys.put("parallel.tp", trainer.get("m", 1), key)
        keys.put("parallel.pp", trainer.get("p", 1), key)
        trainers = math.prod(trainer.values())
        if (wanted := engines + trainers) != nodes * per_node:
            keys.traps.append(f"{key} uses {wanted} GPUs, but the nodes have {nodes * per_node}.")
    elif mode:
        keys.refuse(key, "megarl reads only the forms sglang.d4p1m1+d2p2m1 and d2p2m1")
    keys.ignore(key, "it is empty")
    for key in ("n_nodes", "n_gpus_per_node"):
        keys.mapped(key, f"{trainers} trainer rank(s), on {nodes} node(s)")
    return Gpus(nodes, per_node, trainers)


def _run(keys: Ledger) -> None:
    parts = {"cluster.fileroot": "runs", "experiment_name": "areal", "trial_name": ""}
    if parts.keys() & keys.given.keys():
        folder = os.path.join(*(keys.label(key) or usual for key, usual in parts.items()))
        keys.put("run.dir", folder.rstrip("/"), *parts)
    if keys.label("wandb.mode") != "disabled":
        keys.put("run.wandb_project", keys.label("wandb.project"), "wandb.project")
        keys.put("run.name", keys.label("wandb.name"), "wandb.name")
    keys.copy("exp_ctrl.total_train_epochs", "run.epochs", 5)
    keys.copy("exp_ctrl.benchmark_steps", "run.steps", None, int)
    keys.copy("seed", "run.seed", 0)


def _checkpoints(keys: Ledger) -> None:
    """AReaL keeps what `save_freq` writes, and overwrites what `ckpt_freq` writes for recovery."""
    every = {}
    for name in (f"{k}_freq_{u}" for k in ("save", "ckpt") for u in ("steps", "secs", "epochs")):
        key = f"exp_ctrl.{name}"
        usual = {"save_freq_epochs": 1, "ckpt_freq_secs": 600}.get(name, 0)
        every[key] = max(keys.get(key, 0), 0) if key in keys.given else usual  # null is off
    steps, secs, epochs, lasting = (
        {key: value for key, value in every.items() if part in key and value}
        for part in ("_steps", "_secs", "_epochs", ".save_")
    )
    keys.put("run.save_every", math.gcd(*steps.values()) or None, *steps)
    minutes = min(secs.values()) / 60 if secs else 30.0 if epochs and not steps else None
    keys.put("run.save_minutes", minutes, *secs)
    keys.put("run.keep_checkpoints", None if lasting else 1)
    for key in every:
        keys.ignore(key, "megarl saves by steps and minutes" if key in epochs else "it is off")
    if epochs:
        keys.traps.append(
            "AReaL saves at an epoch's end, and megarl only by steps and minutes. For those same "
            "weights, set run.save_every to the steps of an epoch."
        )
    if lasting and minutes and "run.keep_checkpoints" not in keys.given:
        keys.traps.append(
            f"A checkpoint is saved every {minutes:g} minutes and ALL ARE KEPT, which can fill a "
            "disk. Set run.keep_checkpoints, or run.save_minutes=null."
        )
    modes = {"auto": "auto", "resume": "auto", "save": False, "disabled": False}
    keys.choose("recover_mode", "run.resume", "auto", modes)
