"""The norms of the latents in vLLM's DeepSeek, with the epsilon that the trainer gives them.

vLLM gives them the config's, which in Moonlight is ten times as large.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megarl.models.blocks.latent_attention import LATENT_NORM_EPS
from megarl.models.spec import ModelSpec


@contextmanager
def latent_norms(spec: ModelSpec) -> Iterator[None]:
    """Sets the epsilon as vLLM builds each layer, and so before it compiles them."""
    if not spec.latent or spec.norm_eps == LATENT_NORM_EPS:
        yield
        return
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

    original_init = DeepseekV2DecoderLayer.__init__

    def init(layer: Any, *args: Any, **options: Any) -> None:
        original_init(layer, *args, **options)
        layer.self_attn.kv_a_layernorm.variance_epsilon = LATENT_NORM_EPS
        if hasattr(layer.self_attn, "q_a_layernorm"):
            layer.self_attn.q_a_layernorm.variance_epsilon = LATENT_NORM_EPS

    DeepseekV2DecoderLayer.__init__ = init
    try:
        yield
    finally:
        DeepseekV2DecoderLayer.__init__ = original_init
