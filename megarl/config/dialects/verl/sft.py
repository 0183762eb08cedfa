"""Translates the keys of verl's SFT trainer."""

import os
import re

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl import run
from megarl.config.dialects.verl.fp8 import translate_fp8_training
from megarl.config.dialects.verl.model import translate_weights
from megarl.config.dialects.verl.names import BATCH
from megarl.config.dialects.verl.optimizer import translate_optimizer
from megarl.config.dialects.verl.unmapped import judge_the_rest

_OWN_KEYS = re.compile(
    r"(optim|engine)(\..*)?|model\.partial_pretrain"
    r"|data\.(messages_key|max_length|micro_batch_size\w*|max_token_len_per_gpu)"
)
_TRUNCATIONS = {"error": "refuse", "right": "cut_end"}
_ENGINE_SIZES = {
    "tp": ("tensor_model_parallel_size", "tensor_parallel_size", "tp_size"),
    "pp": ("pipeline_model_parallel_size", "pipeline_parallel_size", "pp_size"),
    "vpp": ("virtual_pipeline_model_parallel_size",),
    "cp": (
        "context_parallel_size",
        "ulysses_sequence_parallel_size",
        "ulysses_parallel_size",
        "cp_size",
    ),
    "ep": ("expert_model_parallel_size", "expert_parallel_size", "ep_size"),
    "etp": ("expert_tensor_parallel_size",),
}


def is_sft(keys: Ledger) -> bool:
    if any(key.startswith("actor_rollout_ref.") for key in keys.given):
        return False
    return "sft_trainer" in keys.program or any(map(_OWN_KEYS.fullmatch, keys.given))


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    """Fills the ledger with settings and verdicts. Returns the GPUs that the command asks for."""
    keys.put("algorithm.name", "sft")
    translate_weights(keys, "model.", "model.freeze_vision_tower")
    if "model.partial_pretrain" in keys.given:  # the path's earlier name
        keys.copy("model.partial_pretrain", "model.path", None, str)
    translate_fp8_training(keys, "engine.")
    _data(keys)
    translate_optimizer(keys, "", "optimizer", default_lr=1e-3)
    for axis, names in _ENGINE_SIZES.items():
        key = keys.spelling(*(f"engine.{name}" for name in names), *names)
        if key in keys.given:
            keys.copy(key, f"parallel.{axis}", 1)

    run.translate_names(keys, "gsm8k-sft", "test")
    run.translate_schedule(keys, usual_epochs=4)
    keys.copy("trainer.seed", "run.seed", 1)
    keys.put("eval.before_training", False)
    run.translate_saving(keys, ["trainer.max_ckpt_to_keep"])
    if not keys.settings["run.save_every"]:  # this trainer saves after its last step all the same
        keys.settings["run.save_every"] = None
    run.translate_resuming(keys)

    nodes = keys.count("trainer.nnodes", 1)
    per_node = keys.count("trainer.n_gpus_per_node", 1)
    for key in ("trainer.nnodes", "trainer.n_gpus_per_node"):
        keys.mapped(key, f"{nodes * per_node} trainer rank(s), on {nodes} node(s)")
    keys.require(r"engine\.router_replay\.mode", "disabled", "routing replay in SFT")
    judge_the_rest(keys)
    return Gpus(nodes, per_node, nodes * per_node)


def _data(keys: Ledger) -> None:
    for split in ("train", "val"):
        key = f"data.{split}_files"
        files = [os.path.expanduser(str(file)) for file in keys.get(key, [])]
        keys.put(f"data.{split}", files, key)
    keys.put("rollout.prompts_per_step", keys.count(BATCH, 256), BATCH)
    keys.put("data.drop_last", True)
    keys.choose("data.truncation", "data.overlong", "error", _TRUNCATIONS)
    keys.copy_mapping("data.apply_chat_template_kwargs", "data.template_kwargs")

    length_key = "data.max_length"
    length = keys.count(length_key, 1024)
    keys.put("data.max_prompt_tokens", length // 2, length_key)
    keys.put("rollout.max_response_tokens", length - length // 2, length_key, why="the sum counts")

    for key, target in {"data.messages_key": "prompt_key", "data.image_key": "images_key"}.items():
        if key in keys.given:
            keys.copy(key, f"data.{target}", None, str)
    for name in ("tools", "enable_thinking"):
        keys.require(rf"data\.{name}_key", name, f"other name for the column {name}")
    thinking_key = "data.enable_thinking_default"
    if keys.given.get(thinking_key, "none").lower() not in ("none", "null"):
        keys.copy(thinking_key, "data.template_kwargs.enable_thinking", False)
    keys.ignore(thinking_key, "the template decides")
    batching = r"pad_mode|balance_dp_token|\w*(micro_batch_size|max_token_len|dynamic_bsz)\w*"
    keys.ignore_all({rf"data\.({batching})": "megarl packs its own passes"})
    keys.ignore("data.ignore_input_ids_mismatch", "each turn gets the prompt that it would in use")
