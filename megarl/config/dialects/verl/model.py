"""Translates verl's keys for the model: its folder, its tower, and its layout."""

import os
import re

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.lora import translate_adapters

_TURBO = "fsdp_config.turbo_config.distributed."
# Each parallel size, under the names that verl's back ends have for it.
_SIZES = {
    "tp": (
        "megatron.tensor_model_parallel_size",
        "torchtitan.tensor_parallel_size",
        _TURBO + "tensor_parallel_size",
        "engine.tp",
    ),
    "pp": (
        "megatron.pipeline_model_parallel_size",
        "torchtitan.pipeline_parallel_size",
        "engine.pp",
    ),
    "vpp": ("megatron.virtual_pipeline_model_parallel_size", "engine.vpp"),
    "cp": (
        "megatron.context_parallel_size",
        "veomni.ulysses_parallel_size",
        "torchtitan.context_parallel_size",
        _TURBO + "ulysses_parallel_size",
        "engine.cp",
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
    ),
    "ep": (
        "megatron.expert_model_parallel_size",
        "veomni.expert_parallel_size",
        "torchtitan.expert_parallel_size",
        _TURBO + "expert_parallel_size",
        "engine.ep",
    ),
    "etp": ("megatron.expert_tensor_parallel_size", "engine.etp"),
}


def translate_weights(keys: Ledger, prefix: str, freeze_key: str) -> None:
    """`prefix` is that of the model's keys, and `freeze_key` the one that freezes its tower."""
    path = keys.get(prefix + "path", kind=str)
    if path:
        keys.put("model.path", os.path.expanduser(path), prefix + "path")
    keys.require(re.escape(prefix) + "(tokenizer|hf_config)_path", path, "second model folder")
    if not keys.get(prefix + "mtp.enable", False):
        keys.ignore_all({re.escape(prefix) + r"mtp\..*": "the next-token (MTP) layers are off"})
    has_own_adapters = "model.lora.rank" in keys.given or "model.lora.path" in keys.given
    if translate_adapters(keys, prefix, "model.lora.") or has_own_adapters:
        keys.ignore(freeze_key, "with LoRA, the tower is frozen")
    else:
        keys.put("model.train_tower", not keys.get(freeze_key, False), freeze_key)


def translate_layout(keys: Ledger, prefix: str) -> None:
    """The actor's parallel sizes. Its keys start with `prefix`."""
    for axis, names in _SIZES.items():
        given = [prefix + name for name in names if prefix + name in keys.given]
        if given or axis not in ("ep", "etp"):
            # A script for several back ends leaves the sizes of the others at 1.
            given.sort(key=lambda key: keys.get(key, 1), reverse=True)
            keys.copy(keys.spelling(*given, prefix + names[0]), f"parallel.{axis}", 1)
    key = prefix + "megatron.sequence_parallel"
    if key in keys.given:
        keys.copy(key, "parallel.sequence_parallel", True)
