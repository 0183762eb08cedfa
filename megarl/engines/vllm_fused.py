"""Puts the fused step in place of vLLM's pass over decoding rows, and so into its CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from megarl.config.schema import Config
from megarl.engines.fused_step import Cache, FusedStep
from megarl.errors import InputError
from megarl.models.spec import ModelSpec


@contextmanager
def fused_decoding(config: Config, spec: ModelSpec, device: torch.device) -> Iterator[None]:
    """Gives the fused step to the vLLM that starts meanwhile, before it captures its graphs."""
    rollout = config.rollout
    # Made now: later vLLM is filling the memory that a sleep discards.
    step = FusedStep(spec, config.max_sequence_tokens, device, rollout.fp8)
    original = GPUModelRunner.initialize_kv_cache

    def initialize_and_fuse(runner: Any, *args: Any) -> None:
        original(runner, *args)
        need = _unmet_need(runner, rollout.fp8)
        if not need:
            runner.model.forward = partial(_forward, step, runner.model)
        elif rollout.fused_decode is True:
            raise InputError(
                f"rollout.fused_decode needs {need}. Change rollout.vllm, or set "
                "rollout.fused_decode=false."
            )

    GPUModelRunner.initialize_kv_cache = initialize_and_fuse
    try:
        yield
    finally:
        GPUModelRunner.initialize_kv_cache = original


def is_fused(runner: Any) -> bool:
    """Whether the runner got the fused step."""
    return "forward" in vars(runner.model)


def _unmet_need(runner: Any, fp8: bool) -> str | None:
    """What is missing from that which `rollout.vllm` or the card made vLLM choose."""
    config = runner.vllm_config
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    graphs = runner.cudagraph_manager.cudagraph_mode
    needs = {
        f"FlashAttention, and vLLM has {min(backends)}": backends == {"FLASH_ATTN"},
        "a KV cache in the model's precision": runner.kv_cache_dtype == runner.dtype,
        "no quantisation but rollout.fp8": fp8 or config.quant_config is None,
        "weights on the GPU": not is_offloaded,
        "CUDA graphs of whole steps, or none": graphs.decode_mode() != CUDAGraphMode.PIECEWISE,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _forward(
    step: FusedStep, model: Any, input_ids: Tensor, positions: Tensor, **inputs: Any
) -> Tensor:
    """The model's `forward`."""
    cache = _decoding_cache(model.model)
    if cache is None:
        return type(model).forward(model, input_ids, positions, **inputs)
    return step(model.model, input_ids, positions, cache)


def _decoding_cache(model: Any) -> Cache | None:
    """This pass's cache, if each row has one token and the pass isn't run in pieces."""
    context = get_forward_context()
    # vLLM captures a whole step's graph as if it ran with none.
    if context.cudagraph_runtime_mode != CUDAGraphMode.NONE or not context.attn_metadata:
        return None
    layers = [get_attention_context(layer.self_attn.attn.layer_name) for layer in model.layers]
    metadata, _, _, slots = layers[0]  # without windows, all layers have the same
    if metadata.max_query_len != 1:
        return None
    stored = [cache for _, _, cache, _ in layers]
    return Cache(stored, slots, metadata.block_table, metadata.seq_lens)
