"""Sliding windows for vLLM's attention layers.

vLLM's Qwen models don't read `layer_types`: of a mix of layers, they would run all in full.
So each layer is given its window as it is built, whatever its model asks for.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from megarl.errors import RunError


@contextmanager
def layer_windows(windows: Sequence[int | None]) -> Iterator[None]:
    """Gives these windows to the layers that vLLM builds meanwhile. None is full attention."""
    original_init = Attention.__init__
    built_windows: dict[int, int | None] = {}

    def init_with_window(layer: Any, *args: Any, prefix: str, **options: Any) -> None:
        index = extract_layer_index(prefix)
        options["per_layer_sliding_window"] = windows[index]
        original_init(layer, *args, prefix=prefix, **options)
        built_windows[index] = layer.sliding_window

    Attention.__init__ = init_with_window
    try:
        with _no_schedule_ahead():
            yield
    finally:
        Attention.__init__ = original_init
    if built_windows != dict(enumerate(windows)):
        raise RunError(
            "vLLM didn't give this model's layers their sliding windows. "
            "Install vllm==0.26.0, or use rollout.engine=embedded."
        )


@contextmanager
def _no_schedule_ahead() -> Iterator[None]:
    """Has FlashAttention 3 schedule its work inside each call, as vLLM does for a mix of layers.

    Where all layers slide, vLLM makes one schedule ahead of them. With it, decoding from CUDA
    graphs gives wrong log-probs.
    """
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder as Builder

    original_init = Builder.__init__

    def init_without_schedule(builder: Any, *args: Any, **options: Any) -> None:
        original_init(builder, *args, **options)
        builder.aot_schedule = False

    Builder.__init__ = init_without_schedule
    try:
        yield
    finally:
        Builder.__init__ = original_init
