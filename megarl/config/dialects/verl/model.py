"""Translates verl's keys for the model: its adapters, its tower, and its layout."""

import os
import re

from megarl.config.dialects.ledger import Ledger

# The matrices in each of Megatron's fused layers.
_FUSED = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
_TOWER = re.compile(r"\W*(visual|vision\w*)\W*")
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
    if _adapters(keys, prefix):
        keys.ignore(freeze_key, "with LoRA, the tower is frozen")
    else:
        keys.put("model.train_tower", not keys.get(freeze_key, False), freeze_key)


def _adapters(keys: Ledger, prefix: str) -> bool:
    """Translates LoRA, as PEFT's keys or Megatron's give it. Returns whether it is on."""
    all_keys = re.escape(prefix) + r"(lora[._].*|(target|exclude)_(modules|parameters))"
    path_key = keys.spelling(prefix + "lora_adapter_path", prefix + "lora.adapter_path")
    if keys.get(path_key, kind=str):
        keys.copy(path_key, "model.lora.path", None, str)
        keys.ignore_all({all_keys: "the adapter's folder sets it"})
        return True
    if keys.get(prefix + "lora.rank", 0) > 0:
        _megatron_adapters(keys, prefix + "lora.")
    elif keys.get(prefix + "lora_rank", 0) > 0:
        keys.copy(prefix + "lora_rank", "model.lora.rank", 0)
        keys.copy(prefix + "lora_alpha", "model.lora.alpha", 16.0)
        _targets(keys, prefix)
    else:
        keys.ignore_all({all_keys: "LoRA is off"})
        return False
    keys.ignore(prefix + "lora.merge", "megarl's engine always samples from the merged weights")
    keys.require(re.escape(prefix) + r"lora(_|\.)rank", 0, "second kind of adapter")
    return True


def _megatron_adapters(keys: Ledger, prefix: str) -> None:
    keys.copy(prefix + "rank", "model.lora.rank", 0)
    keys.copy(prefix + "alpha", "model.lora.alpha", 32.0)
    _targets(keys, prefix)
    pattern = re.escape(prefix)
    keys.require(pattern + "type", ("lora", "canonical_lora"), "such kind of adapter")
    keys.require(pattern + "dropout", 0, "dropout")
    keys.require(pattern + "lora_A_init_method", "kaiming", "other start for adapters than PEFT's")
    keys.require(pattern + "lora_B_init_method", "zero", "other start for adapters than PEFT's")
    unused = "(dropout_position|a2a_experimental|dtype|freeze_\\w+)"
    keys.ignore_all({pattern + unused: "only the adapters train, in float32, with no dropout"})
    keys.traps.append(
        "megarl's adapters are PEFT's: one for each matrix, not for each of Megatron's fused "
        "layers, with Kaiming's first values."
    )


def _targets(keys: Ledger, prefix: str) -> None:
    key = prefix + "target_modules"
    names = [str(name) for name in keys.get(key, ["all-linear"])]
    if names == ["all-linear"] or set(names) == set(_FUSED):
        keys.put("model.lora.targets", "all", key, why="the language model's matrices")
    elif all(re.fullmatch(r"[\w.]+", name) for name in names):
        matrices = [matrix for name in names for matrix in _FUSED.get(name, [name])]
        keys.put("model.lora.targets", matrices, key)
    else:
        keys.refuse(key, "megarl takes no pattern. List the ends of the matrices' names")

    key = prefix + "exclude_modules"
    if not all(_TOWER.fullmatch(str(name)) for name in keys.get(key, [])):
        keys.refuse(
            key, f"megarl leaves out only the tower. List the rest in {prefix}target_modules"
        )
    keys.ignore(key, "the tower gets no adapters")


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
