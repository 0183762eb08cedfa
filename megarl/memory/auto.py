"""Values for the memory settings that are `auto`, from a rough count of bytes on one GPU."""

import math
from typing import Any

from megarl.cluster.layout import Layout
from megarl.config.schema import Config
from megarl.models.spec import ModelSpec

GIB = 2**30
OVERHEAD = 4 * GIB  # CUDA, NCCL, vLLM's graphs, the head's chunk and two weight buckets
CPU_TOKENS, GPU_TOKENS, FEWEST_TOKENS = 4096, 16384, 4096


def resolve_memory(
    config: Config, spec: ModelSpec, layout: Layout, gpu_bytes: int | None, train: bool = True
) -> dict[str, Any]:
    """The `memory` keys that were `auto`. Model dtype and engine must be decided already."""
    auto = {key for key, value in config.memory if value == "auto"}
    if gpu_bytes is None:
        chosen = {"tokens_per_microbatch": CPU_TOKENS, "recompute": "none", "engine_sleep": False}
    else:
        chosen = _fit(config, spec, layout, gpu_bytes, train)
    return {key: value for key, value in chosen.items() if key in auto}


def _fit(
    config: Config, spec: ModelSpec, layout: Layout, gpu_bytes: int, train: bool
) -> dict[str, Any]:
    given, size = config.memory, 2 if config.model.dtype == "bfloat16" else 4
    table = spec.vocab * spec.hidden
    whole = spec.layers * spec.layer_parameters + table * (1 if spec.tied else 2)
    layers = math.ceil(spec.layers / layout.pp)
    shard = (whole if layout.pp == 1 else layers * spec.layer_parameters + table) / layout.tp
    learner = (size + 4 + 12 / (layout.dp * layout.cp)) * (1 + config.algorithm.has_critic)
    trainer = shard * (learner + size * bool(config.algorithm.kl.coef)) * train
    free = gpu_bytes * given.gpu_fraction - OVERHEAD - trainer
    engine = whole * size / layout.engine_tp

    def activations(tokens: int, recompute: bool) -> float:
        heads = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_dim
        stream = spec.hidden / (layout.tp if layout.sequence_parallel else 1)
        layer = 4 * stream + (heads * (2 if spec.qk_norm else 1) + 3 * spec.ffn) / layout.tp
        # A first stage holds as many micro-batches as there are stages; backward adds two layers.
        kept = spec.layers * (stream if recompute else layer) + 2 * layer
        return kept * size * max(tokens, config.max_sequence_tokens) / layout.cp

    fixed = given.tokens_per_microbatch
    tokens = FEWEST_TOKENS * layout.cp if fixed == "auto" else fixed
    recompute = given.recompute == "full" or (
        given.recompute == "auto" and activations(tokens, False) > free
    )
    while fixed == "auto" and tokens < GPU_TOKENS and activations(2 * tokens, recompute) <= free:
        tokens *= 2

    per_token = 2 * spec.layers * max(spec.kv_heads // layout.engine_tp, 1) * spec.head_dim * size
    sequence = per_token * (config.max_sequence_tokens + 128)  # with its partly filled blocks
    samples = config.rollout.prompts_per_step * max(
        s.samples_per_prompt or 1 for s in config.rollout.stages
    )
    wanted = sequence * math.ceil(samples * layout.engine_tp / layout.ranks)
    if given.kv_cache_gib != "auto":
        wanted = int(given.kv_cache_gib * GIB)
    beside_training = free - engine - activations(tokens, recompute)
    sleep = given.engine_sleep
    if sleep == "auto":
        sleep = config.rollout.sync_weights and wanted > beside_training
    cache = max(min(wanted, free - engine if sleep else beside_training), sequence)
    return {
        "tokens_per_microbatch": tokens,
        "recompute": "full" if recompute else "none",
        "engine_sleep": sleep,
        "kv_cache_gib": math.ceil(cache / GIB * 100) / 100,
    }
