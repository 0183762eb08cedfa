"""Layers without RoPE in vLLM's Llama, which then is a SmolLM3.

For SmolLM3 itself vLLM has only its wrapper of transformers. That patches transformers' class, of
which `megarl verify` needs an instance in the same process.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from megarl.errors import RunError


class _NoRope(nn.Module):
    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k


@contextmanager
def without_rope(layers: Collection[int]) -> Iterator[None]:
    """Takes RoPE out of these layers as vLLM builds them, and so before it compiles them."""
    if not layers:
        yield
        return
    from vllm.model_executor.models.llama import LlamaAttention
    from vllm.model_executor.models.utils import extract_layer_index

    original_init = LlamaAttention.__init__
    changed = set()

    def init(attention: Any, *args: Any, prefix: str, **options: Any) -> None:
        original_init(attention, *args, prefix=prefix, **options)
        index = extract_layer_index(prefix)
        if index in layers and hasattr(attention, "rotary_emb"):
            attention.rotary_emb = _NoRope()
            changed.add(index)

    LlamaAttention.__init__ = init
    try:
        yield
    finally:
        LlamaAttention.__init__ = original_init
    if changed != set(layers):
        raise RunError(
            "vLLM kept RoPE in layers of this model that have none. "
            "Install vllm==0.26.0, or use rollout.engine=embedded."
        )
