"""Puts the fused step in place of vLLM's forward pass for few rows, and so into its CUDA graphs."""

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

from megarl.engines.fused_step import MAX_ROWS, Attention, FusedStep
from megarl.errors import InputError


@contextmanager
def fused_decoding(step: FusedStep) -> Iterator[None]:
    """Gives `step` to the vLLM that starts meanwhile, just before it captures its graphs.

    vLLM is then filling the memory that a sleep discards, so `step` must have been made before.
    """
    original = GPUModelRunner.initialize_kv_cache

    def initialize_and_fuse(runner: Any, *args: Any) -> None:
        original(runner, *args)
        _check(runner)
        runner.model.forward = partial(_forward, step, runner.model)

    GPUModelRunner.initialize_kv_cache = initialize_and_fuse
    try:
        yield
    finally:
        GPUModelRunner.initialize_kv_cache = original


def _check(runner: Any) -> None:
    """Refuses what `rollout.vllm` or the card may have made vLLM choose."""
    config = runner.vllm_config
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    graphs = runner.cudagraph_manager.cudagraph_mode.decode_mode()
    needs = {
        f"FlashAttention, and vLLM has {min(backends)}": backends == {"FLASH_ATTN"},
        "a KV cache in the model's precision": runner.kv_cache_dtype == runner.dtype,
        "weights that aren't quantised": config.quant_config is None,
        "weights on the GPU": not is_offloaded,
        "CUDA graphs of whole steps, or none": graphs != CUDAGraphMode.PIECEWISE,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise InputError(
                f"rollout.fused_decode needs {need}. Change rollout.vllm, or set "
                "rollout.fused_decode=false."
            )


def _forward(
    step: FusedStep, model: Any, input_ids: Tensor, positions: Tensor, **inputs: Any
) -> Tensor:
    """The model's `forward`. vLLM captures a whole step's graph as if it ran with none."""
    context = get_forward_context()
    is_whole = context.cudagraph_runtime_mode == CUDAGraphMode.NONE and context.attn_metadata
    if len(positions) > MAX_ROWS or not is_whole:
        return type(model).forward(model, input_ids, positions, **inputs)
    attentions = [_attention(layer.self_attn.attn.layer_name) for layer in model.model.layers]
    return step(model.model, input_ids, positions, attentions)


def _attention(name: str) -> Attention:
    metadata, layer, cache, slots = get_attention_context(name)

    def attend(queries: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        layer.impl.forward(layer, queries, None, None, cache, metadata, output=output)
        return output

    return Attention(cache, slots, attend)
