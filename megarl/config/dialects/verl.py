"""verl's keys for the model, the data, sampling, rewards, GPUs and the run."""

import os
from typing import Any

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl_algorithm import ACTOR, ROLLOUT, Era, find_era, translate_algorithm

MODEL = "actor_rollout_ref.model.path"
_WORKER = r"(actor_rollout_ref\.(actor|ref|rollout|model)|critic(\.model)?)\."
_OPTIM = r"(actor_rollout_ref\.actor|critic)\.optim\."
_BF16 = ("bf16", "bfloat16", "fp32", "float32")
_STOCK: tuple[str, ...] = ("config", "./config")  # verl's own YAML files
_STOCK += tuple(f"ppo_{kind}trainer{end}" for kind in ("", "megatron_") for end in ("", ".yaml"))
_FOREIGN = f"megarl can't read verl's format: merge one into a model, and give that as {MODEL}."
_LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    r"--config-\w+|-c[npd]": ("reader for YAML files: give their settings as keys", _STOCK),
    r"(reward\.)?reward_model\.enable": ("learned reward model", (False,)),
    r"(reward_model|reward)\.sandbox_fusion\.url": ("remote sandbox", ()),
    _WORKER + r"(lora_rank|lora\.rank|lora_adapter_path)": ("LoRA", (0,)),
    _WORKER + r"(\w+\.)?(model_)?dtype": ("such precision", _BF16),
    _WORKER + r"megatron\.expert_\w+_size": ("expert parallelism", (1,)),
    _WORKER + "(custom_chat_template|external_lib)": ("such change to a model", ()),
    _WORKER + r"override_config\.\w+_(dropout|pdrop)": ("dropout", (0,)),
    ACTOR + "use_token_level_loss": ("switch of aggregation but loss_agg_mode", (True,)),
    _OPTIM + "optimizer": ("optimizer but AdamW", ("AdamW", "adam")),
    _OPTIM + "total_training_steps": ("schedule of another length than the run", (-1,)),
    ROLLOUT + r"multi_turn\.enable": ("multi-turn rollout", (False,)),
    ROLLOUT + "ignore_eos": ("generation past EOS", (False,)),
    ROLLOUT + "do_sample": ("greedy training rollout", (True,)),
    ROLLOUT + "quantization": ("quantised engine", ()),
    r"algorithm\.use_pf_ppo": ("reweighted resampling", (False,)),
    r"algorithm\.rollout_correction\.(rollout_rs|bypass_mode|rollout_is_batch_normalize)": (
        "correction but truncated importance sampling",
        (False,),
    ),
    r"data\.(train|val)_max_samples": ("limit on rows", (-1,)),
    r"data\.(tokenizer|image_key|video_key|(custom_cls|sampler)\.\w+)": ("such loader", ()),
    r"trainer\.val_only": ("run that only validates: use `megarl eval`", (False,)),
}
_IGNORED = {
    _WORKER + r"\w*(micro_batch_size|max_token_len|dynamic_bsz)\w*": "megarl sizes its own passes, "
    "and divides by counts over the whole update",
    _WORKER + r"(\w+\.)?(\w*offload\w*|enable_gradient_checkpointing)|.*\.recompute_\w+": "it only "
    "trades memory for time, which megarl decides itself",
    _WORKER + r"(strategy|fsdp_config\..*)": "Megatron trains, and sharding changes no result",
    _WORKER + r"(ulysses_sequence_parallel_size|megatron\.\w*parallel\w*)": "the reference and the "
    "critic have the actor's layout, which changes no result",
    _WORKER + r"(use_(remove_padding|fused_kernels|liger|torch_compile|shm)|fused_kernel_options.*"
    r"|entropy_(checkpointing|from_logits_with_chunking)|calculate_entropy"
    r"|override_config\.attn_implementation"
    r"|megatron\.(use_(distributed_optimizer|mbridge|remove_padding)|vanilla_mbridge))": "megarl "
    "has its own kernels for the same maths",
    ROLLOUT + r"(name|mode|gpu_memory_utilization|max_num_\w+|max_model_len|enforce_eager"
    r"|free_cache_engine|enable_(chunked_prefill|prefix_caching)|load_format|layered_summon"
    r"|disable_log_stats|calculate_log_probs|\w+_parallel_size|cudagraph_\w+|agent\.num_workers"
    r"|update_weights_\w+|checkpoint_engine\..*)": "megarl sets up the engine itself, and samples "
    "from the same distribution",
    r"actor_rollout_ref\.hybrid_engine": "the GPU counts decide where the engines run",
    r"trainer\.balance_batch": "megarl always evens out the ranks' tokens",
    r"data\.(val_batch_size|validation_shuffle)": "validation covers every prompt either way",
    r"data\.(\w*workers|return_\w+|use_shm)|reward\.num_workers|reward_model\.launch_reward_fn_async"
    r"|.*\.trust_remote_code": "it concerns how verl loads and hands over data, not what it is",
    r"(reward\.)?reward_model\.(model\..*|\w*micro_batch\w*)": "no reward model is in use",
    _WORKER + r"(lora_alpha|target_modules|exclude_modules|multi_turn\..*)": "its feature is off",
    r".*\bprofiler?(_steps|\..*)|global_profiler\..*": "profiling: see run.profile",
    r"trainer\.(log_val_generations|validation_data_dir)": "TensorBoard gets sample responses",
    r"trainer\.(default_hdfs_dir|del_local_ckpt_after_load)|.*\.checkpoint\.\w+": "it only "
    "concerns where and how verl stores checkpoints",
    r"(ray_init|ray_kwargs|hydra|transfer_queue)\..*|.*\.nccl_timeout"
    r"|trainer\.(device|ray_\w+|use_legacy_worker_impl)": "it only concerns how verl starts",
}


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    era = find_era(keys)
    if path := keys.get(MODEL, kind=str):
        keys.put("model.path", os.path.expanduser(path), MODEL)
    _data(keys, era)
    _sampling(keys, era)
    translate_algorithm(keys, era)
    _reward(keys)
    gpus = _gpus(keys, ranks)
    _run(keys)
    _checkpoints(keys)
    keys.lack({_WORKER + "(tokenizer_path|path)": ("second tokenizer or reference", (path,))})
    keys.lack({r"actor_rollout_ref\.ref\.model\.path": ("separate reference model", (path,))})
    keys.lack(_LACKING)
    keys.ignore_all(_IGNORED)
    return gpus


def _data(keys: Ledger, era: Era) -> None:
    for split in ("train", "val"):
        files = keys.get(key := f"data.{split}_files", [])
        keys.put(f"data.{split}", [os.path.expanduser(str(file)) for file in files], key)
    keys.copy("data.max_prompt_length", "data.max_prompt_tokens", 512)
    keys.copy("data.shuffle", "data.shuffle", True)
    keys.put("data.drop_last", True)
    drop, cut = "data.filter_overlong_prompts", "data.truncation"
    if keys.get(drop, era.old):
        keys.put("data.overlong", "drop", drop)
        keys.ignore(cut, "overlong prompts are dropped first")
    else:
        sides = {"error": "refuse", "left": "cut_start", "right": "cut_end", "middle": "cut_middle"}
        keys.put("data.overlong", keys.choose(cut, "data.overlong", "error", sides), drop)
    for key, target in (("prompt_key", "prompt_key"), ("reward_fn_key", "source_key")):
        if column := keys.get(f"data.{key}", kind=str):
            keys.put(f"data.{target}", column, f"data.{key}")
    arguments = "data.apply_chat_template_kwargs"
    for key in keys.open(arguments + r"(\..+)?"):
        keys.copy(key, "data.template_kwargs" + key.removeprefix(arguments), None)


def _sampling(keys: Ledger, era: Era) -> None:
    def sampler(prefix: str, section: str, temperature: float) -> None:
        keys.copy(prefix + "temperature", f"{section}.temperature", temperature)
        keys.copy(prefix + "top_p", f"{section}.top_p", 1.0)
        keys.put(
            f"{section}.top_k", max(keys.get(prefix + "top_k", -1), 0) or None, prefix + "top_k"
        )

    keys.copy("data.max_response_length", "rollout.max_response_tokens", 512)
    sampler(ROLLOUT, "rollout", 1.0)
    val = ROLLOUT + "val_kwargs."
    if era.deepscaler:
        keys.copy(ROLLOUT + "n_val", "eval.samples_per_prompt", 8)
        keys.copy(ROLLOUT + "val_temperature", "eval.temperature", 0.6)
        return
    keys.copy(val + "n", "eval.samples_per_prompt", 1)
    if keys.get(val + "do_sample", False):
        sampler(val, "eval", 0.0)
        keys.mapped(val + "do_sample", "eval.temperature, eval.top_p and eval.top_k apply")
    else:
        keys.put("eval.temperature", 0.0, val + "do_sample", why="greedy")
        keys.ignore_all({val + "(temperature|top_p|top_k)": "without do_sample, it is greedy"})


def _reward(keys: Ledger) -> None:
    path = keys.spelling("reward.custom_reward_function.path", "custom_reward_function.path")
    custom = path.removesuffix("path")
    if file := keys.get(path, kind=str):
        function = f"{file}:{keys.get(custom + 'name', 'compute_score')}"
        keys.put("reward.function", function, path, custom + "name")
        for key in keys.open(custom + r"reward_kwargs(\..+)?"):
            keys.copy(key, "reward.kwargs" + key.removeprefix(custom + "reward_kwargs"), None)
    keys.ignore_all({custom + "(path|name|reward_kwargs.*)": "no function's path is given"})

    key = keys.spelling("reward.reward_manager.name", "reward_model.reward_manager")
    manager = keys.get(key, "dapo")  # only DAPO's own program has an overlong buffer by default
    if manager not in ("naive", "prime", "dapo"):
        keys.refuse(key, "megarl calls a reward on one response at a time, as naive does")
    keys.ignore(key, "megarl always scores in parallel, and the response alone")

    buffers = [f"{name}.reward_kwargs.overlong_buffer_cfg." for name in ("reward", "reward_model")]
    buffers += [f"{name}.overlong_buffer." for name in ("reward_model", "custom_reward_function")]
    on, size, factor = (
        keys.spelling(*(buffer + name for buffer in buffers))
        for name in ("enable", "len", "penalty_factor")
    )
    if keys.get(on, False) and manager == "dapo":
        keys.put("reward.overlong_tokens", keys.get(size, 0), on, size)
        keys.copy(factor, "reward.overlong_penalty", 0.0)
        limit = keys.settings["rollout.max_response_tokens"]
        keys.lack({r".*\.max_resp_len": ("overlong limit but the response limit", (limit,))})
    off = "the overlong penalty is off, or the reward manager is not dapo"
    for buffer in buffers:
        keys.ignore_all(
            {buffer + "(enable|len|penalty_factor)": off, buffer + "log": "it only logs"}
        )
    keys.ignore_all({r".*\.max_resp_len": off})


def _gpus(keys: Ledger, ranks: int | None) -> Gpus:
    nodes, per_node = keys.count("trainer.nnodes", 1), keys.count("trainer.n_gpus_per_node", 8)
    trainers, engines, within = nodes * per_node, 0, ROLLOUT + "n_gpus"
    if keys.get(within, 0):
        engines, sources = keys.count(within, 1), [within]
        trainers -= keys.get("rollout.gpus", engines)  # megarl's own setting wins
        if trainers < 1:
            keys.refuse(within, f"it leaves none of the {nodes * per_node} GPUs to train on")
    elif sources := keys.open(r"rollout\.(nnodes|n_gpus_per_node)"):
        engines = keys.count("rollout.nnodes", 1) * keys.count("rollout.n_gpus_per_node", 8)
    if engines:
        keys.put("rollout.gpus", engines, *sources)
        _one_step_off(keys, sources)
    keys.ignore(within, "no GPU is set aside for generation")
    for key in ("trainer.nnodes", "trainer.n_gpus_per_node"):
        keys.mapped(key, f"{trainers} trainer rank(s), on {nodes} node(s)")

    # The default of 2 changes no result, so it gives way where it can't divide the GPUs.
    default = 1 if (keys.get("rollout.gpus", engines) or ranks or trainers) % 2 else 2
    keys.copy(ROLLOUT + "tensor_model_parallel_size", "rollout.tp", default)
    megatron = ACTOR + "megatron."
    cp = keys.spelling(megatron + "context_parallel_size", ACTOR + "ulysses_sequence_parallel_size")
    for key, axis in {
        megatron + "tensor_model_parallel_size": "tp",
        megatron + "pipeline_model_parallel_size": "pp",
        megatron + "virtual_pipeline_model_parallel_size": "vpp",
        cp: "cp",
    }.items():
        keys.copy(key, f"parallel.{axis}", 1)
    if (key := megatron + "sequence_parallel") in keys.given:
        keys.copy(key, "parallel.sequence_parallel", True)
    return Gpus(nodes, per_node, trainers)


def _one_step_off(keys: Ledger, sources: list[str]) -> None:
    keys.put("rollout.max_staleness", 1, *sources)
    if (level := "algorithm.importance.level") not in keys.settings:
        keys.put(level, "none", *sources)
        if level not in keys.given:
            keys.traps.append(
                "verl trains on stale samples as if they were fresh, and so will this run. "
                f"To correct for the lag, add {level}=token."
            )


def _run(keys: Ledger) -> None:
    project, experiment, folder = (
        f"trainer.{name}" for name in ("project_name", "experiment_name", "default_local_dir")
    )
    names = keys.label(project, "verl_examples"), keys.label(experiment, "gsm8k")
    usual = "checkpoints/{}/{}".format(*names) if all(names) else None
    keys.put("run.dir", keys.label(folder, usual), folder)
    keys.put("run.name", names[1], experiment)
    loggers = keys.get("trainer.logger", ["console", "wandb"])
    wandb = (names[0] or "verl_examples") if "wandb" in loggers else None
    keys.put("run.wandb_project", wandb, "trainer.logger", project)
    if others := [x for x in loggers if x not in ("console", "wandb", "tensorboard", "file")]:
        keys.traps.append(
            f"megarl doesn't log to {', '.join(map(str, others))}. "
            "The run directory has TensorBoard's files and metrics.jsonl."
        )
    keys.copy("trainer.total_epochs", "run.epochs", 30)
    keys.copy("trainer.total_training_steps", "run.steps", None, int)
    keys.copy("data.seed", "run.seed", 0)
    every = max(keys.get("trainer.test_freq", -1), 0) or None
    keys.put("run.eval_every", every, "trainer.test_freq", why="" if every else "only at the end")
    keys.copy("trainer.val_before_train", "eval.before_training", True)
    if (key := "trainer.rollout_data_dir") in keys.given:
        keep = keys.given[key].lower() not in ("null", "")
        keys.put("run.keep_samples", keep, key, why="in the run directory")


def _checkpoints(keys: Ledger) -> None:
    keys.put("run.save_every", max(keys.get("trainer.save_freq", -1), 0), "trainer.save_freq")
    keys.put("run.save_minutes", None)  # further saves would push out those that verl keeps
    # One checkpoint holds both models, so it stays as long as verl would keep either.
    models = ("actor", "critic") if keys.settings["algorithm.name"] == "ppo" else ("actor",)
    limits = [f"trainer.max_{model}_ckpt_to_keep" for model in models]
    kept = [keys.get(limit, 0) for limit in limits]
    if keys.get(key := "trainer.remove_previous_ckpt_in_save", False):
        keys.put("run.keep_checkpoints", max(*kept, 1), key, *limits)
    elif min(kept) > 0:
        keys.put("run.keep_checkpoints", max(kept), key, *limits)
    else:
        why = "all stay, unless both actor and critic have a limit" if max(kept) > 0 else "all stay"
        keys.put("run.keep_checkpoints", None, key, *limits, why=why)
    keys.ignore("trainer.max_critic_ckpt_to_keep", "there is no critic")

    mode, source = "trainer.resume_mode", "trainer.resume_from_path"
    if keys.get(mode, "auto") == "resume_path":
        path = keys.put("run.resume", keys.get(source, ""), mode, source)
        if not path:
            keys.refuse(mode, f"it needs {source}")
        if os.path.basename(path.rstrip("/")).startswith("global_step_"):
            keys.refuse(source, _FOREIGN.rstrip("."))
        return
    resume = keys.choose(mode, "run.resume", "auto", {"auto": "auto", "disable": False})
    keys.ignore(source, f"{mode} is not resume_path")
    folder = keys.settings["run.dir"]
    if resume and folder and os.path.exists(f"{folder}/latest_checkpointed_iteration.txt"):
        keys.traps.append(f"verl's checkpoints in {folder} are not resumed. {_FOREIGN}")
