"""Translates the keys of verl's PPO trainers."""

import os

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl import run
from megarl.config.dialects.verl.algorithm import translate_algorithm
from megarl.config.dialects.verl.corrections import translate_corrections
from megarl.config.dialects.verl.era import Era, find_era
from megarl.config.dialects.verl.experts import translate_experts
from megarl.config.dialects.verl.fp8 import translate_fp8_rollouts, translate_fp8_training
from megarl.config.dialects.verl.model import translate_layout, translate_weights
from megarl.config.dialects.verl.names import ACTOR, ROLLOUT, WEIGHTS
from megarl.config.dialects.verl.placement import (
    has_own_rollout_nodes,
    prompts_per_step,
    translate_placement,
)
from megarl.config.dialects.verl.reward import translate_reward
from megarl.config.dialects.verl.teacher import translate_teacher
from megarl.config.dialects.verl.tools import translate_tools
from megarl.config.dialects.verl.unmapped import judge_the_rest

_TRUNCATIONS = {"error": "refuse", "left": "cut_start", "right": "cut_end", "middle": "cut_middle"}


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    """Fills the ledger with settings and verdicts. Returns the GPUs that the command asks for."""
    era = find_era(keys)
    translate_weights(keys, WEIGHTS, ACTOR + "freeze_vision_tower")
    _data(keys, era)
    _lengths(keys)
    _sampling(keys, ROLLOUT, "rollout", temperature=1.0)
    _validation_sampling(keys, era)
    translate_algorithm(keys, era, prompts_per_step(keys))
    translate_teacher(keys)
    translate_corrections(keys, usually_bypasses=has_own_rollout_nodes(keys))
    translate_tools(keys)
    _run(keys)
    translate_reward(keys)
    gpus = translate_placement(keys, ranks)
    translate_layout(keys, ACTOR)
    translate_experts(keys)
    translate_fp8_rollouts(keys)
    translate_fp8_training(keys, ACTOR + "megatron.")
    model = keys.get(WEIGHTS + "path", kind=str)
    keys.require(r"actor_rollout_ref\.ref\.(model\.)?path", model, "separate reference model")
    keys.require(r"(critic\.model|data)\.tokenizer(_path)?", model, "second tokenizer")
    keys.require(r"critic\.model\.hf_config_path", None, "second model folder")
    judge_the_rest(keys)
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

    columns = {
        "data.prompt_key": "data.prompt_key",
        "data.reward_fn_key": "data.source_key",
        "data.image_key": "data.images_key",
    }
    for key, target in columns.items():
        column = keys.get(key, kind=str)
        if column:
            keys.put(target, column, key)
    keys.copy_mapping("data.apply_chat_template_kwargs", "data.template_kwargs")
    keys.copy_mapping("data.mm_processor_kwargs", "data.image_kwargs")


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


def _lengths(keys: Ledger) -> None:
    length_key = keys.spelling(ROLLOUT + "response_length", "data.max_response_length")
    response = keys.copy(length_key, "rollout.max_response_tokens", 512)
    keys.ignore(
        ROLLOUT + "prompt_length", "data.max_prompt_length is the limit, and nothing is padded"
    )
    total_key = ROLLOUT + "max_model_len"
    total = keys.settings["data.max_prompt_tokens"] + response
    if keys.get(total_key, total) < total:
        keys.refuse(total_key, f"megarl cuts no response short of its limit. Raise it to {total}")


def _run(keys: Ledger) -> None:
    run.translate_names(keys, "verl_examples", "gsm8k")
    run.translate_schedule(keys, usual_epochs=30)
    keys.copy("data.seed", "run.seed", 0)
    keys.copy("trainer.val_before_train", "eval.before_training", True)
    samples_key = "trainer.rollout_data_dir"
    if samples_key in keys.given:
        keep = keys.given[samples_key].lower() not in ("null", "")
        keys.put("run.keep_samples", keep, samples_key, why="in the run directory")
    models = ("actor", "critic") if keys.settings["algorithm.name"] == "ppo" else ("actor",)
    run.translate_saving(keys, [f"trainer.max_{model}_ckpt_to_keep" for model in models])
    keys.ignore("trainer.max_critic_ckpt_to_keep", "there is no critic")
    run.translate_resuming(keys)
