"""Translates verl's keys for the model, the data, sampling, rewards, GPUs and the run."""

import os

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl_algorithm import ACTOR, ROLLOUT, translate_algorithm
from megarl.config.dialects.verl_era import Era, find_era
from megarl.config.dialects.verl_tools import translate_tools
from megarl.config.dialects.verl_unmapped import IGNORED, UNSUPPORTED, WORKER

MODEL = "actor_rollout_ref.model.path"
_FOREIGN_CHECKPOINT = (
    f"megarl can't read verl's format: merge one into a model, and give that as {MODEL}"
)
_TRUNCATIONS = {"error": "refuse", "left": "cut_start", "right": "cut_end", "middle": "cut_middle"}
_LOGGERS = ("console", "wandb", "tensorboard", "file")
_OVERLONG_BUFFERS = (  # where verl has kept these keys over time
    "reward.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.overlong_buffer.",
    "custom_reward_function.overlong_buffer.",
)


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    """Fills the ledger with settings and verdicts. Returns the GPUs that the command asks for."""
    era = find_era(keys)
    model = keys.get(MODEL, kind=str)
    if model:
        keys.put("model.path", os.path.expanduser(model), MODEL)
    _data(keys, era)
    keys.copy("data.max_response_length", "rollout.max_response_tokens", 512)
    _sampling(keys, ROLLOUT, "rollout", temperature=1.0)
    _validation_sampling(keys, era)
    translate_algorithm(keys, era)
    translate_tools(keys)
    _reward_function(keys)
    _overlong_penalty(keys, _reward_manager(keys))
    gpus = _gpus(keys, ranks)
    _parallelism(keys)
    _experts(keys)
    _names_and_logging(keys)
    _schedule(keys)
    _saving(keys)
    _resuming(keys)
    keys.require(WORKER + "(tokenizer_path|path)", model, "second tokenizer or reference")
    keys.require(r"actor_rollout_ref\.ref\.model\.path", model, "separate reference model")
    keys.refuse_unsupported(UNSUPPORTED)
    keys.ignore_all(IGNORED)
    return gpus


def _data(keys: Ledger, era: Era) -> None:
    for split in ("train", "val"):
        key = f"data.{split}_files"
        files = [os.path.expanduser(str(file)) for file in keys.get(key, [])]
        keys.put(f"data.{split}", files, key)
    keys.copy("data.max_prompt_length", "data.max_prompt_tokens", 512)
    keys.copy("data.shuffle", "data.shuffle", True)
    keys.put("data.drop_last", True)

    filter_key = "data.filter_overlong_prompts"
    if keys.get(filter_key, era.old):
        keys.put("data.overlong", "drop", filter_key)
        keys.ignore("data.truncation", "overlong prompts are dropped first")
    else:
        overlong = keys.choose("data.truncation", "data.overlong", "error", _TRUNCATIONS)
        keys.put("data.overlong", overlong, filter_key)

    columns = {"data.prompt_key": "data.prompt_key", "data.reward_fn_key": "data.source_key"}
    for key, target in columns.items():
        column = keys.get(key, kind=str)
        if column:
            keys.put(target, column, key)
    _copy_mapping(keys, "data.apply_chat_template_kwargs", "data.template_kwargs")


def _copy_mapping(keys: Ledger, source: str, target: str) -> None:
    """Copies a mapping, whether it is given whole or a key at a time."""
    for key in keys.undecided(source + r"(\..+)?"):
        keys.copy(key, target + key.removeprefix(source), None)


def _sampling(keys: Ledger, prefix: str, section: str, temperature: float) -> None:
    keys.copy(prefix + "temperature", f"{section}.temperature", temperature)
    keys.copy(prefix + "top_p", f"{section}.top_p", 1.0)
    keys.put(f"{section}.top_k", keys.limit(prefix + "top_k"), prefix + "top_k")


def _validation_sampling(keys: Ledger, era: Era) -> None:
    if era.deepscaler:
        keys.copy(ROLLOUT + "n_val", "eval.samples_per_prompt", 8)
        keys.copy(ROLLOUT + "val_temperature", "eval.temperature", 0.6)
        return
    prefix = ROLLOUT + "val_kwargs."
    keys.copy(prefix + "n", "eval.samples_per_prompt", 1)
    if keys.get(prefix + "do_sample", False):
        _sampling(keys, prefix, "eval", temperature=0.0)
        keys.mapped(prefix + "do_sample", "eval.temperature, eval.top_p and eval.top_k apply")
    else:
        keys.put("eval.temperature", 0.0, prefix + "do_sample", why="greedy")
        keys.ignore_all({prefix + "(temperature|top_p|top_k)": "without do_sample, it is greedy"})


def _reward_function(keys: Ledger) -> None:
    path_key = keys.spelling("reward.custom_reward_function.path", "custom_reward_function.path")
    prefix = path_key.removesuffix("path")
    file = keys.get(path_key, kind=str)
    if file:
        name = keys.get(prefix + "name", "compute_score")
        keys.put("reward.function", f"{file}:{name}", path_key, prefix + "name")
        _copy_mapping(keys, prefix + "reward_kwargs", "reward.kwargs")
    keys.ignore_all({prefix + "(path|name|reward_kwargs.*)": "no function's path is given"})


def _reward_manager(keys: Ledger) -> str:
    """Checks verl's reward manager, and returns its name."""
    key = keys.spelling("reward.reward_manager.name", "reward_model.reward_manager")
    # Only DAPO's own program has an overlong buffer by default.
    manager: str = keys.get(key, "dapo")
    if manager not in ("naive", "prime", "dapo", "batch"):
        keys.refuse(key, "megarl calls rewards only as naive, prime, dapo and batch do")
    if manager == "batch":
        keys.ignore(key, "a function that takes solution_strs gets one prompt's group at a time")
        return manager
    keys.ignore(key, "megarl always scores in parallel, and the response alone")
    return manager


def _overlong_penalty(keys: Ledger, manager: str) -> None:
    def buffer_key(name: str) -> str:
        return keys.spelling(*(prefix + name for prefix in _OVERLONG_BUFFERS))

    enable_key = buffer_key("enable")
    length_key = buffer_key("len")
    factor_key = buffer_key("penalty_factor")
    if keys.get(enable_key, False) and manager == "dapo":
        keys.put("reward.overlong_tokens", keys.get(length_key, 0), enable_key, length_key)
        keys.copy(factor_key, "reward.overlong_penalty", 0.0)
        limit = keys.settings["rollout.max_response_tokens"]
        keys.require(r".*\.max_resp_len", limit, "overlong limit but the response limit")
    unused = "the overlong penalty is off, or the reward manager is not dapo"
    for prefix in _OVERLONG_BUFFERS:
        keys.ignore_all({prefix + "(enable|len|penalty_factor)": unused})
        keys.ignore_all({prefix + "log": "it only logs"})
    keys.ignore_all({r".*\.max_resp_len": unused})


def _gpus(keys: Ledger, ranks: int | None) -> Gpus:
    """Divides the GPUs between trainers and engines."""
    nodes = keys.count("trainer.nnodes", 1)
    per_node = keys.count("trainer.n_gpus_per_node", 8)
    trainers = nodes * per_node
    engines = 0
    # The engines' GPUs are either taken from the trainer's nodes, or come on top of them.
    taken_key = ROLLOUT + "n_gpus"
    if keys.get(taken_key, 0):
        engine_keys = [taken_key]
        engines = keys.count(taken_key, 1)
        trainers -= keys.get("rollout.gpus", engines)  # megarl's own setting wins
        if trainers < 1:
            keys.refuse(taken_key, f"it leaves none of the {nodes * per_node} GPUs to train on")
    else:
        engine_keys = keys.undecided(r"rollout\.(nnodes|n_gpus_per_node)")
        if engine_keys:
            engines = keys.count("rollout.nnodes", 1) * keys.count("rollout.n_gpus_per_node", 8)
    if engines:
        keys.put("rollout.gpus", engines, *engine_keys)
        _one_step_off(keys, engine_keys)
    keys.ignore(taken_key, "no GPU is set aside for generation")
    for key in ("trainer.nnodes", "trainer.n_gpus_per_node"):
        keys.mapped(key, f"{trainers} trainer rank(s), on {nodes} node(s)")

    # verl's default of 2 changes no result, so it gives way where it can't divide the GPUs.
    generating_gpus = keys.get("rollout.gpus", engines) or ranks or trainers
    default_tp = 1 if generating_gpus % 2 else 2
    keys.copy(ROLLOUT + "tensor_model_parallel_size", "rollout.tp", default_tp)
    return Gpus(nodes, per_node, trainers)


def _parallelism(keys: Ledger) -> None:
    prefix = ACTOR + "megatron."
    cp_key = keys.spelling(
        prefix + "context_parallel_size", ACTOR + "ulysses_sequence_parallel_size"
    )
    keys.copy(prefix + "tensor_model_parallel_size", "parallel.tp", 1)
    keys.copy(prefix + "pipeline_model_parallel_size", "parallel.pp", 1)
    keys.copy(prefix + "virtual_pipeline_model_parallel_size", "parallel.vpp", 1)
    keys.copy(cp_key, "parallel.cp", 1)
    if prefix + "sequence_parallel" in keys.given:
        keys.copy(prefix + "sequence_parallel", "parallel.sequence_parallel", True)


def _experts(keys: Ledger) -> None:
    """Maps only what is given: megarl's own defaults suit dense models too."""
    prefix = ACTOR + "megatron."
    sizes = {"expert_model_parallel_size": "ep", "expert_tensor_parallel_size": "etp"}
    for name, axis in sizes.items():
        if prefix + name in keys.given:
            keys.copy(prefix + name, f"parallel.{axis}", 1)
    mode = keys.spelling(prefix + "router_replay.mode", ACTOR + "router_replay.mode")
    if mode in keys.given:
        modes = {"disabled": "none", "R2": "trainer", "R3": "engine"}
        keys.choose(mode, "algorithm.routing_replay", "disabled", modes)
    keys.ignore(ROLLOUT + "enable_rollout_routing_replay", "the engine records routes for replay")


def _one_step_off(keys: Ledger, sources: list[str]) -> None:
    """Sets the staleness that verl has when the engines have GPUs of their own."""
    keys.put("rollout.max_staleness", 1, *sources)
    level = "algorithm.importance.level"
    if level not in keys.settings:
        keys.put(level, "none", *sources)
        if level not in keys.given:
            keys.traps.append(
                "verl trains on stale samples as if they were fresh, and so will this run. "
                f"To correct for the lag, add {level}=token."
            )


def _names_and_logging(keys: Ledger) -> None:
    project = keys.label("trainer.project_name", "verl_examples")
    experiment = keys.label("trainer.experiment_name", "gsm8k")
    default_dir = f"checkpoints/{project}/{experiment}" if project and experiment else None
    dir_key = "trainer.default_local_dir"
    keys.put("run.dir", keys.label(dir_key, default_dir), dir_key)
    keys.put("run.name", experiment, "trainer.experiment_name")

    loggers = keys.get("trainer.logger", ["console", "wandb"])
    wandb_project = None
    if "wandb" in loggers:
        wandb_project = project or "verl_examples"
    keys.put("run.wandb_project", wandb_project, "trainer.logger", "trainer.project_name")
    unsupported = [str(logger) for logger in loggers if logger not in _LOGGERS]
    if unsupported:
        keys.traps.append(
            f"megarl doesn't log to {', '.join(unsupported)}. "
            "The run directory has TensorBoard's files and metrics.jsonl."
        )


def _schedule(keys: Ledger) -> None:
    """The run's length and seed, when it validates, and whether it keeps its samples."""
    keys.copy("trainer.total_epochs", "run.epochs", 30)
    keys.copy("trainer.total_training_steps", "run.steps", None, int)
    keys.copy("data.seed", "run.seed", 0)
    every = keys.limit("trainer.test_freq")
    keys.put("run.eval_every", every, "trainer.test_freq", why="" if every else "only at the end")
    keys.copy("trainer.val_before_train", "eval.before_training", True)
    samples_key = "trainer.rollout_data_dir"
    if samples_key in keys.given:
        keep = keys.given[samples_key].lower() not in ("null", "")
        keys.put("run.keep_samples", keep, samples_key, why="in the run directory")


def _saving(keys: Ledger) -> None:
    keys.put("run.save_every", keys.limit("trainer.save_freq") or 0, "trainer.save_freq")
    keys.put("run.save_minutes", None)  # further saves would push out those that verl keeps
    # One checkpoint holds both models, so it stays as long as verl would keep either.
    models = ("actor", "critic") if keys.settings["algorithm.name"] == "ppo" else ("actor",)
    limit_keys = [f"trainer.max_{model}_ckpt_to_keep" for model in models]
    limits = [keys.get(key, 0) for key in limit_keys]
    remove_key = "trainer.remove_previous_ckpt_in_save"
    if keys.get(remove_key, False):
        keys.put("run.keep_checkpoints", max(*limits, 1), remove_key, *limit_keys)
    elif min(limits) > 0:
        keys.put("run.keep_checkpoints", max(limits), remove_key, *limit_keys)
    else:
        why = "all stay"
        if max(limits) > 0:
            why += ", unless both actor and critic have a limit"
        keys.put("run.keep_checkpoints", None, remove_key, *limit_keys, why=why)
    keys.ignore("trainer.max_critic_ckpt_to_keep", "there is no critic")


def _resuming(keys: Ledger) -> None:
    mode_key = "trainer.resume_mode"
    path_key = "trainer.resume_from_path"
    if keys.get(mode_key, "auto") == "resume_path":
        path = keys.put("run.resume", keys.get(path_key, ""), mode_key, path_key)
        if not path:
            keys.refuse(mode_key, f"it needs {path_key}")
        if os.path.basename(path.rstrip("/")).startswith("global_step_"):
            keys.refuse(path_key, _FOREIGN_CHECKPOINT)
        return
    resume = keys.choose(mode_key, "run.resume", "auto", {"auto": "auto", "disable": False})
    keys.ignore(path_key, f"{mode_key} is not resume_path")
    folder = keys.settings["run.dir"]
    if resume and folder and os.path.exists(f"{folder}/latest_checkpointed_iteration.txt"):
        keys.traps.append(f"verl's checkpoints in {folder} are not resumed. {_FOREIGN_CHECKPOINT}.")
