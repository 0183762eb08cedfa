"""Faster kernels for transformers' Qwen towers, which compute the same."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# With "flash" in its name, a tower hands over all images at once, with their bounds.
_PACKED_ATTENTION = "megarl_flash"
_HEAD_MULTIPLE = 8  # that FlashAttention needs


def speed_up(visual: Any) -> None:
    convolution = visual.patch_embed.proj
    convolution.forward = partial(_embed_patches, convolution)
    is_half_on_gpu = convolution.weight.is_cuda and convolution.weight.dtype == torch.bfloat16
    head_size = visual.config.hidden_size // visual.config.num_heads
    if is_half_on_gpu and head_size % _HEAD_MULTIPLE == 0:
        from transformers import AttentionInterface

        AttentionInterface.register(_PACKED_ATTENTION, _attend)
        visual.config._attn_implementation = _PACKED_ATTENTION


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its input is a product, which needs no plan from cuDNN."""
    return nn.functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _attend(
    _module: nn.Module,
    *qkv: Tensor,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **_: Any,
) -> tuple[Tensor, None]:
    """One kernel, where SDPA would take one for each image or window, and wait for their sizes."""
    q, k, v = (x[0].transpose(0, 1) for x in qkv)
    bounds = cu_seq_lens_q
    output, *_unused = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, max_length_q, max_length_q, 0.0, False, False, scale=scaling
    )
    return output, None
