"""Translates where verl generates, and how far ahead of the training."""

import math

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl.names import BATCH, MINI_BATCH, ROLLOUT

_ASYNC = "async_training."
_V1 = "trainer.v1."


def is_fully_async(keys: Ledger) -> bool:
    has_own_keys = any(key.startswith(_ASYNC) for key in keys.given)
    return has_own_keys or _config_name(keys).startswith("fully_async")


def has_own_rollout_nodes(keys: Ledger) -> bool:
    """Whether it is for the one-step-off or the fully asynchronous trainer."""
    has_sizes = "rollout.nnodes" in keys.given or "rollout.n_gpus_per_node" in keys.given
    return has_sizes or is_fully_async(keys) or _config_name(keys).startswith("one_step_off")


def _config_name(keys: Ledger) -> str:
    return str(keys.get(keys.spelling("--config-name", "-cn"), ""))


def prompts_per_step(keys: Ledger) -> int:
    """The prompts that train between two weight syncs."""
    if not is_fully_async(keys):
        return int(keys.put("rollout.prompts_per_step", keys.count(BATCH, 1024), BATCH))
    factors = {_ASYNC + "require_batches": 1, _ASYNC + "trigger_parameter_sync_step": 4}
    updates = math.prod(keys.count(key, usual) for key, usual in factors.items())
    keys.ignore_all({rf"{BATCH}|data\.gen_batch_size": "this trainer takes prompts one by one"})
    prompts = updates * keys.count(MINI_BATCH, 256)
    return int(keys.put("rollout.prompts_per_step", prompts, *factors, why="between two syncs"))


def schedule_steps_per_sync(keys: Ledger) -> int:
    """How often verl's learning rate moves on between two weight syncs. megarl's does once."""
    if is_fully_async(keys):
        return keys.count(_ASYNC + "trigger_parameter_sync_step", 4)
    mode = keys.get(_V1 + "trainer_mode", "sync")
    return keys.count(f"{_V1}{mode}.parameter_sync_step", 4 if mode == "separate_async" else 1)


def translate_placement(keys: Ledger, ranks: int | None) -> Gpus:
    """Divides the GPUs between trainers and engines, and bounds the staleness."""
    nodes = keys.count("trainer.nnodes", 1)
    per_node = keys.count("trainer.n_gpus_per_node", 8)
    trainers = nodes * per_node
    engines = 0
    # The engines' GPUs are either taken from the trainer's nodes, or come on top of them.
    taken_key = ROLLOUT + "n_gpus"
    mode = keys.get(_V1 + "trainer_mode", "sync")
    if keys.get(taken_key, 0):
        engines = keys.put("rollout.gpus", keys.count(taken_key, 1), taken_key)
        trainers -= keys.get("rollout.gpus", engines)  # megarl's own setting wins
        if trainers < 1:
            keys.refuse(taken_key, f"it leaves none of the {nodes * per_node} GPUs to train on")
        _staleness(keys, 1, taken_key)
    elif is_fully_async(keys):
        engines = _added_gpus(keys, "rollout.", 8)
        _fully_async(keys)
    elif has_own_rollout_nodes(keys):
        engines = _added_gpus(keys, "rollout.", 8)
        _staleness(keys, 1, "rollout.nnodes", "rollout.n_gpus_per_node")
    elif mode != "sync":
        if mode == "separate_async":
            engines = _added_gpus(keys, ROLLOUT, per_node)
        _buffered(keys, mode)
    keys.ignore_all({ROLLOUT + r"(nnodes|n_gpus\w*)": "no GPU is set aside for generation"})
    keys.ignore_all({_V1 + r"(trainer_mode|\w*sync(\..*)?|sampler\.max_\w+)": "its mode is off"})
    for key in ("trainer.nnodes", "trainer.n_gpus_per_node"):
        keys.mapped(key, f"{trainers} trainer rank(s), on {nodes} node(s)")

    # verl's default of 2 changes no result, so it gives way where it can't divide the GPUs.
    generating_gpus = keys.get("rollout.gpus", engines) or ranks or trainers
    default_tp = 1 if generating_gpus % 2 else 2
    keys.copy(ROLLOUT + "tensor_model_parallel_size", "rollout.tp", default_tp)
    return Gpus(nodes, per_node, trainers)


def _added_gpus(keys: Ledger, prefix: str, usual_per_node: int) -> int:
    nodes_key = prefix + "nnodes"
    per_node_key = prefix + "n_gpus_per_node"
    engines = keys.count(nodes_key, 1) * keys.count(per_node_key, usual_per_node)
    return int(keys.put("rollout.gpus", engines, nodes_key, per_node_key))


def _staleness(keys: Ledger, steps: int, *sources: str) -> None:
    """Sets the bound, and keeps megarl from correcting for a lag where verl doesn't."""
    keys.put("rollout.max_staleness", steps, *sources)
    level = "algorithm.importance.level"
    if not steps or level in keys.settings:
        return
    keys.put(level, "none", *sources)
    if level not in keys.given and keys.settings.get("algorithm.old_logprobs") != "engine":
        keys.traps.append(
            "verl trains on stale samples as if they were fresh, and so will this run. "
            f"To correct for the lag, add {level}=token."
        )


def _fully_async(keys: Ledger) -> None:
    """verl bounds the share of extra samples under way, and megarl the steps of their lag."""
    share_key = _ASYNC + "staleness_threshold"
    share = keys.get(share_key, 0.1)
    _staleness(keys, math.ceil(share), share_key)
    batch = keys.settings["rollout.prompts_per_step"]
    if share:
        samples = int(batch * (1 + share)) * keys.settings["rollout.samples_per_prompt"]
        keys.put("rollout.samples_in_flight", samples, share_key)

    total_key = "rollout.total_rollout_steps"
    if keys.given.get(total_key, "").lower() == "null":
        keys.mapped(total_key, "run.epochs decides the run's length")
    elif not keys.get("trainer.total_training_steps", kind=int):
        steps = max(keys.get(total_key, 100) // batch, 1)
        keys.put("run.steps", steps, total_key, why="its prompts, over those of a step")
        keys.traps.append(
            f"verl stops at {total_key} or at trainer.total_epochs, whichever is first. This run "
            f"takes all {steps} step(s). To go by epochs, add run.steps=null."
        )
    keys.ignore(total_key, "trainer.total_training_steps takes its place")
    if "rollout.test_freq" in keys.given:
        keys.put("run.eval_every", keys.limit("rollout.test_freq"), "rollout.test_freq")
    if "rollout.total_epochs" in keys.given:
        keys.copy("rollout.total_epochs", "run.epochs", 1)
    if not keys.get(_ASYNC + "partial_rollout", True):
        keys.traps.append("Unlike in verl, an unfinished response goes on under new weights.")
    keys.mapped(_ASYNC + "partial_rollout", "a response always goes on under new weights")
    keys.ignore("rollout.n", f"verl reads {ROLLOUT}n")
    scheduling = r"(use_trainer_do_validate|\w*dynamic_\w+|concurrent_\w+|checkpoint_engine\..*)"
    keys.ignore_all({_ASYNC + scheduling: "it only decides which GPU does what"})


def _buffered(keys: Ledger, mode: str) -> None:
    """The trainers that keep some batches under way, beside the one that trains."""
    mode_key = _V1 + "trainer_mode"
    if mode not in ("colocate_async", "separate_async"):
        keys.refuse(mode_key, f"megarl lacks {mode}. It has sync, colocate_async, separate_async")
    ahead_key = f"{_V1}{mode}.num_warmup_batches"
    span_key = _V1 + "sampler.max_off_policy_threshold"
    steps = min(math.ceil(keys.get(ahead_key, 1.0)), keys.count(span_key, 8) - 1)
    _staleness(keys, steps, mode_key, ahead_key, span_key)
    keys.ignore(_V1 + "sampler.max_off_policy_strategy", "no sample ever gets too old")
    keys.ignore(f"{_V1}{mode}.parameter_sync_step", "the weights are sent once a batch")
    keys.ignore_all({rf"{_V1}{mode}\.hybrid_rollout\..*": "it only decides which GPU does what"})
