"""Translates verl's keys for LoRA, as PEFT or Megatron has them."""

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


def translate_adapters(keys: Ledger, prefix: str, target: str) -> bool:
    """Translates one model's keys into the settings under `target`. Returns whether LoRA is on."""
    all_keys = re.escape(prefix) + r"(lora[._].*|(target|exclude)_(modules|parameters))"
    path_key = keys.spelling(prefix + "lora_adapter_path", prefix + "lora.adapter_path")
    if keys.get(path_key, kind=str):
        keys.copy(path_key, target + "path", None, str)
        keys.ignore_all({all_keys: "the adapter's folder sets it"})
        return True
    if keys.get(prefix + "lora.rank", 0) > 0:
        _megatron_adapters(keys, prefix + "lora.", target)
    elif keys.get(prefix + "lora_rank", 0) > 0:
        keys.copy(prefix + "lora_rank", target + "rank", 0)
        keys.copy(prefix + "lora_alpha", target + "alpha", 16.0)
        _targets(keys, prefix, target)
    else:
        keys.ignore_all({all_keys: "LoRA is off"})
        return False
    keys.ignore(prefix + "lora.merge", "megarl's engine always samples from the merged weights")
    keys.require(re.escape(prefix) + r"lora(_|\.)rank", 0, "second kind of adapter")
    return True


def _megatron_adapters(keys: Ledger, prefix: str, target: str) -> None:
    keys.copy(prefix + "rank", target + "rank", 0)
    keys.copy(prefix + "alpha", target + "alpha", 32.0)
    _targets(keys, prefix, target)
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


def _targets(keys: Ledger, prefix: str, target: str) -> None:
    key = prefix + "target_modules"
    names = [str(name) for name in keys.get(key, ["all-linear"])]
    if names == ["all-linear"] or set(names) == set(_FUSED):
        keys.put(target + "targets", "all", key, why="the language model's matrices")
    elif all(re.fullmatch(r"[\w.]+", name) for name in names):
        matrices = [matrix for name in names for matrix in _FUSED.get(name, [name])]
        keys.put(target + "targets", matrices, key)
    else:
        keys.refuse(key, "megarl takes no pattern. List the ends of the matrices' names")

    key = prefix + "exclude_modules"
    if not all(_TOWER.fullmatch(str(name)) for name in keys.get(key, [])):
        keys.refuse(
            key, f"megarl leaves out only the tower. List the rest in {prefix}target_modules"
        )
    keys.ignore(key, "the tower gets no adapters")
