"""Plug-ins that let verl run at its best without the flash-attn package.

Importing this registers attn_implementation="torch_varlen": the FlashAttention-2 kernels for
variable lengths that torch ships, so that verl stays free of padding. It also lets verl's fused
head run with untied embeddings.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from verl.utils import fsdp_utils


@lru_cache(maxsize=1)  # a tensor hashes by identity, and the layers of a pass share theirs
def _segments(position_ids: Tensor) -> tuple[Tensor, int]:
    starts = (position_ids[0] == 0).nonzero().flatten()
    bounds = torch.cat([starts, starts.new_tensor([position_ids.shape[1]])]).int()
    return bounds, int(bounds.diff().max())


def torch_varlen(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    assert query.shape[0] == 1 and attention_mask is None, "expects one packed row"
    bounds, longest = _segments(options["position_ids"])
    q, k, v = (x[0].transpose(0, 1).to(torch.bfloat16) for x in (query, key, value))
    out = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=options["scaling"]
    )[0]
    return out[None], None


AttentionInterface.register("torch_varlen", torch_varlen)

_wrap_targets = fsdp_utils._select_fsdp2_wrap_targets


def _all_but_the_head(model: Any, layer_classes: list[str]) -> list[Any]:
    """The fused head never calls that module, so FSDP2 would never gather its weight."""
    head = model.get_output_embeddings()
    return [module for module in _wrap_targets(model, layer_classes) if module is not head]


fsdp_utils._select_fsdp2_wrap_targets = _all_but_the_head


def quick_sampler(**options: Any) -> Any:
    """verl's own sampler, looking for finished rollouts every 0.1 s instead of every 2 s."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    return ReplayBuffer(poll_interval=0.1, **options)


def quick_async_sampler(**options: Any) -> Any:
    """The same as `quick_sampler`, for verl's asynchronous mode."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

    return ReplayBufferAsync(poll_interval=0.1, **options)
